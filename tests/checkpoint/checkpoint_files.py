"""Writes and reads checkpoint files without Paddle."""

import contextlib
import io
import json
import zlib

import numpy as np

from vendor_layers import cli
from vendor_layers.checkpoint.formats.dtypes import raw
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.safetensors import Writer
from vendor_layers.checkpoint.formats.stored import Contents, Piece, Stored


def command(*arguments):
    """The exit status, standard output and standard error of `vendor-layers`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(list(map(str, arguments)))
    return status, out.getvalue(), err.getvalue()


def succeeds(*arguments):
    status, out, err = command(*arguments)
    assert status == 0, err
    return out


def refusal(*arguments):
    status, _, err = command(*arguments)
    assert (status, err.count("\n")) == (2, 1), err
    return err


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write_whole(folder, tensors):
    """A checkpoint of degree 1, from {name: (layout, array)}."""
    folder.mkdir()
    contents, file = Contents(folder, manifest.FORMAT), "model.safetensors"
    listing = [(name, array.dtype.name, array.shape) for name, (_, array) in tensors.items()]
    with Writer(folder / file, "model", listing) as writer:
        for name, (layout, array) in tensors.items():
            piece = Piece.of(layout, 1, 0, file, *writer.write(name, [raw(array)]))
            contents.tensors["model"][name] = Stored(name, array.dtype.name, layout, 1, (piece,))
    contents.files[file] = writer.record
    manifest.write(contents, folder / manifest.NAME)
    return folder


def edit_manifest(folder, change):
    """Apply `change`, and then mend the checksum by the documented recipe."""
    data = json.loads((folder / "manifest.json").read_text())
    del data["crc32"]
    change(data)
    data["crc32"] = zlib.crc32(json.dumps(data, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(data))


def expected_shard(whole, layout, degree, rank):
    """The slice that a rank should hold, worked out without the methods of `Layout`."""
    if layout.axis is None:
        return whole
    held = []
    for part in np.split(np.arange(whole.shape[layout.axis]), np.cumsum(layout.parts)[:-1]):
        units = part.reshape(-1, layout.granularity)
        if layout.kv_heads is None:
            mine = np.array_split(units, degree)[rank]
        elif degree <= layout.kv_heads:
            mine = np.array_split(np.stack(np.split(units, layout.kv_heads)), degree)[rank]
        else:
            groups = [list(peers) for peers in np.array_split(np.arange(degree), layout.kv_heads)]
            (group,) = (index for index, peers in enumerate(groups) if rank in peers)
            mine = np.split(units, layout.kv_heads)[group]
            if len(mine) > 1:
                mine = np.array_split(mine, len(groups[group]))[groups[group].index(rank)]
        held.append(mine.ravel())
    return np.take(whole, np.concatenate(held), layout.axis)
