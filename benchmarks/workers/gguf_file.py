"""A Hugging Face Llama with a tied head as llama.cpp's file, without its tokenizer."""

from __future__ import annotations

import ctypes
import json
import sys
from pathlib import Path

import gguf
import llama_cpp
from safetensors.torch import load_file


def write_gguf(folder: Path, path: Path, kind: str) -> None:
    """`kind` is llama.cpp's name for the type of the matrices, such as "Q8_0"."""
    if kind == "IQ4_NL":  # which only llama.cpp itself can encode
        write_gguf(folder, whole := path.with_suffix(".f32"), "F32")
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL, True
        options.token_embedding_type = gguf.GGMLQuantizationType[kind]
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)):
            sys.exit("llama.cpp could not quantise the model.")
        return
    config = json.loads((folder / "config.json").read_bytes())
    heads, width = config["num_attention_heads"], config["hidden_size"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            values = (
                values.reshape(-1, 2, width // heads // 2, width).swapaxes(1, 2).reshape(-1, width)
            )
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quants.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
