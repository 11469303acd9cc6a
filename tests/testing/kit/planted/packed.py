"""Faults in attention over packed documents and windows."""

from dataclasses import replace

import numpy as np
import paddle

from planted.library import fault
from vendor_layers import ops
from vendor_layers.backend import Documents

attend = ops.declarations()["packed_attention"].portable


def with_offsets(options, offsets):
    return replace(options, documents=Documents(np.unique(offsets)))


def row_ends(query):
    return np.arange(query.shape[0] + 1) * query.shape[1]


@fault("packed_attention", "documents-")
def documents_are_ignored(state, query, key, value, options):
    return attend(query, key, value, replace(options, documents=None))


@fault("packed_attention", "documents-")
def each_document_takes_a_token_of_the_next(state, query, key, value, options):
    late = np.append(options.documents.offsets[:-1] + 1, row_ends(query))
    return attend(query, key, value, with_offsets(options, late))


@fault("packed_attention", "documents-")
def every_row_has_the_first_rows_documents(state, query, key, value, options):
    first = options.documents.offsets[options.documents.offsets <= query.shape[1]]
    return attend(query, key, value, with_offsets(options, first + row_ends(query)[:-1, None]))


@fault("packed_attention", "documents-")
def the_first_calls_offsets_are_kept(state, query, key, value, options):
    documents = state.setdefault(tuple(query.shape[:2]), options.documents)
    return attend(query, key, value, replace(options, documents=documents))


@fault("packed_attention", "documents-")
def only_forward_knows_the_documents(state, query, key, value, options):
    whole = attend(query, key, value, replace(options, documents=None))
    return whole + (attend(query, key, value, options) - whole).detach()


@fault("packed_attention", "documents-")
def documents_are_always_causal(state, query, key, value, options):
    return attend(query, key, value, replace(options, causal=True))


@fault("packed_attention", "causal")
def documents_are_never_causal(state, query, key, value, options):
    return attend(query, key, value, replace(options, causal=False))


@fault("packed_attention", "documents-")
def a_nan_reaches_other_documents(state, query, key, value, options):
    return attend(query, key, value, options) + 0 * value.sum(1, keepdim=True)


@fault("packed_attention", "scaled")
def the_packed_kernel_has_a_fixed_scale(state, query, key, value, options):
    return attend(query, key, value, replace(options, scale=query.shape[3] ** -0.5))


@fault("packed_attention", "padding_mask")
def documents_displace_the_mask(state, query, key, value, options):
    return attend(query, key, value, replace(options, mask=None))


@fault("packed_attention", "sizes_of_documents")
def only_256_documents_are_told_apart(state, query, key, value, options):
    if options.documents is not None:
        options = with_offsets(options, np.append(options.documents.offsets[:256], row_ends(query)))
    return attend(query, key, value, options)


@fault("packed_attention", "window-")
def the_window_leaves_out_the_querys_own_key(state, query, key, value, options):
    return attend(query, key, value, replace(options, window=options.window + 1))


@fault("packed_attention", "wide_window")
def the_window_is_rounded_up_to_whole_blocks(state, query, key, value, options):
    return attend(query, key, value, replace(options, window=-(-options.window // 64) * 64))


@fault("packed_attention", "window_in_documents")
def documents_displace_the_window(state, query, key, value, options):
    return attend(query, key, value, replace(options, window=None))


@fault("packed_attention", "window_decoding")
def the_window_is_aligned_with_the_first_key(state, query, key, value, options):
    rows, columns = paddle.arange(query.shape[1]).unsqueeze(1), paddle.arange(key.shape[1])
    mask = (columns > rows - options.window).unsqueeze([0, 1])
    return attend(query, key, value, replace(options, mask=mask, window=None))
