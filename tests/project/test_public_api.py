"""Every name, command, flag and variable of ours that the manual shows must exist."""

import argparse
import pkgutil
import re
from pathlib import Path

import public_api
import pytest

from vendor_layers import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *(ROOT / "docs").rglob("*.md")])
SOURCES = [*public_api.PACKAGE.rglob("*"), *(public_api.PACKAGE / "backends").rglob("*")]
MODULES = "mpu|ops|checkpoint|lora|patching|toolkit|testing"
DOTTED = re.compile(rf"(?<![\w./-])(?:(?:vl|vendor_layers)\.|(?=(?:{MODULES})\.))(\w+(?:\.\w+)*)")
IMPORT = re.compile(r"from vendor_layers([\w.]*) import (?:\(([^)]*)\)|([\w, ]+))")
COMMAND = re.compile(r"(?:^|`|\$ |=\S* )vendor-layers ([a-z]+)((?:\\\n|[^`\n|#;&])*)", re.MULTILINE)
# Other programs' flags, and a typing mistake that the manual shows on purpose.
NOT_OURS = {
    "--exhaustive",
    "--master",
    "--signal",
    "--tensor_parallel_degree",
    "VENDOR_LAYERS_STRCIT",
}
FILE_OR_PREFIX = re.compile(r"(\.(py|md|json|safetensors)|_)$")


def missing_names(text):
    names = [name for name in DOTTED.findall(text) if not FILE_OR_PREFIX.search(name)]
    for module, *listed in IMPORT.findall(text):
        members = re.findall(r"(?:^|,)\s*(\w+)", "".join(listed))
        names += [f"{module}.{member}".lstrip(".") for member in members]
    for name in names:
        try:
            pkgutil.resolve_name(f"vendor_layers.{name}")
        except (ImportError, AttributeError):
            yield name


def missing_flags(text):
    """In a command, its own flags. In a span of code by itself, those of any command or script."""
    parser = cli._parser()
    (commands,) = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    flags = {name: set(command._option_string_actions) for name, command in commands.items()}
    for name, rest in COMMAND.findall(text):
        ours = re.split(r"\S+\.py\b", rest)[0]  # what follows a script is the script's
        if name in flags:
            yield from set(re.findall(r"(?<!\S)--[\w-]+", ours)) - flags[name]
        else:
            yield name
    folders = "examples", "benchmarks", "vendor_layers/testing"
    scripts = [path.read_text("utf-8") for name in folders for path in (ROOT / name).rglob("*.py")]
    others = re.findall(r'"(--[\w-]+)"', "".join([text, *scripts]))
    yield from set(re.findall(r"`(--[\w-]+)", text)).difference(*flags.values(), others)


@pytest.fixture(scope="module")
def variables():
    """Those that the source names in a string of their own, as it does to read one."""
    source = "".join(path.read_text("utf-8") for path in SOURCES if path.suffix in (".py", ".cc"))
    return set(re.findall(r'"((?:VENDOR_LAYERS|FLAGS_NPU)_\w+)"', source))


def missing(text, variables):
    shown = set(re.findall(r"\b(?:VENDOR_LAYERS|FLAGS_NPU)_\w*[A-Z0-9]\b", text))
    return {*missing_names(text), *missing_flags(text), *(shown - variables)} - NOT_OURS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_what_a_page_shows_exists(page, variables):
    assert missing(page.read_text("utf-8"), variables) == set()


def test_each_kind_of_mistake_is_found(variables):
    text = """`vl.Liner`, `mpu.divide`, `mpu.divid`, `--no-such`, `vendor-layers explane`
from vendor_layers.ops import rms_norm as norm, rms_nrom
VENDOR_LAYERS_DEVISE=npu vendor-layers run --ranks 2 --json train.py --its-own"""
    wrong = "Liner mpu.divid --no-such explane ops.rms_nrom VENDOR_LAYERS_DEVISE --json"
    assert missing(text, variables) == set(wrong.split())


def test_every_exported_name_exists():
    assert {"vendor_layers.Linear", "vendor_layers.mpu.divide"} <= dict(public_api.names()).keys()
