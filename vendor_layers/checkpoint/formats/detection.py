"""Tells which format a folder is in."""

from __future__ import annotations

from pathlib import Path

from vendor_layers.checkpoint.formats import conflicts, limits, weight_sets
from vendor_layers.checkpoint.formats.files import os_errors, read_json
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.stored import Contents, some
from vendor_layers.errors import CheckpointError

OURS, PLAIN, TRAINER = manifest.FORMAT, huggingface.FORMAT, "paddlenlp-trainer"


def _has_our_manifest(folder: Path) -> bool:
    """Other tools use the same file name."""
    if not (folder / manifest.NAME).is_file():
        return False
    if any(folder.glob("shards-*/model-rank*")) or any(folder.glob("model-rank*.safetensors")):
        return True
    try:
        return read_json(folder / manifest.NAME, limits.MANIFEST_BYTES).get("format") == OURS
    except CheckpointError:
        return (folder / huggingface.SINGLE).exists()  # damaged, which reading it will report


def format_of(path: Path) -> str | None:
    if path.is_file():
        is_safetensors = path.name.removesuffix(huggingface.INDEX_ENDING).endswith(".safetensors")
        return PLAIN if is_safetensors else None
    if _has_our_manifest(path):
        return OURS
    if any(path.glob("model_state*.pdparams")):
        return TRAINER
    return PLAIN if has_safetensors(path) else None


def has_safetensors(folder: Path) -> bool:
    # Not `exists`: a broken link is a missing file, and should be reported as one.
    names = {entry.name for entry in folder.glob("*")}
    if {huggingface.SINGLE, huggingface.INDEX} & names:
        return True
    if huggingface.CONFIG in names and any(name.endswith(".safetensors") for name in names):
        return huggingface.NAMED_WEIGHTS in read_json(folder / huggingface.CONFIG)
    return False


def detect(path: Path) -> str:
    with os_errors(f"read {path}"):
        if found := format_of(path):
            return found
        if not path.exists():
            raise CheckpointError(f"{path} does not exist. Give the folder of a checkpoint.")
        if not path.is_dir():
            raise CheckpointError(f"{path} is a file. Give the folder of a checkpoint.")
        if (path / weight_sets.ADAPTER_CONFIG).exists():
            raise CheckpointError(
                f"{path} holds only an adapter. Load it with lora.load, or merge it with "
                "`vendor-layers export`."
            )
        if pickled := sorted(path.glob("pytorch_model*.bin")):
            raise CheckpointError(
                f"{pickled[0]} is a pickle of PyTorch's. Write the model again with transformers' "
                "save_pretrained, which gives safetensors."
            )
        within = sorted(p.name for p in path.iterdir() if p.is_dir() and format_of(p))
    raise CheckpointError(
        f"{path} is not a checkpoint: it has no {manifest.NAME}, {huggingface.SINGLE} or "
        "model_state*.pdparams. "
        + (f"Give one of its folders: {some(within)}." if within else "Did a save to it finish?")
    )


def open_for_load(path: Path) -> Contents:
    found = detect(path)
    if found == TRAINER and not has_safetensors(path):
        raise CheckpointError(
            f"{path} is a checkpoint of PaddleNLP's Trainer. Resume it in Trainer, or load its "
            f"weights after `vendor-layers reshard {path} DST --degree 1`."
        )
    contents = manifest.read(path) if found == OURS else huggingface.read(path)
    conflicts.require_one_set(contents)
    return contents
