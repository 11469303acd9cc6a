"""Runs the manual's code. `make site` checks its links.

| A block | Is |
|---|---|
| One with a file's name as its first comment, or in a comment above it | Written to that file |
| Any other `python` | Run in one process and on two ranks, with those above it on its page |
| `sh` | Run by bash, in the folder with those files, `examples` and a `book.txt` |
| One that begins `# Needs a card` | Not run |
| One under `<!-- run by FILE::TEST -->` | Left to that test, which takes its steps at CI's size |
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import ranks

ROOT = ranks.TESTS.parent
README, CHINESE = ROOT / "README.md", ROOT / "README.zh-CN.md"
# The benchmarks' commands are all that performance.md has, and CI measures no speed.
PAGES = [README, *sorted(p for p in (ROOT / "docs").rglob("*.md") if p.stem != "performance")]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    note: str
    language: str
    code: str

    @property
    def run_by(self):
        return self.note.partition("run by ")[2]

    @property
    def file(self):
        named = re.match(r"(?:# )?([\w/]+\.\w+)$", self.note or self.code.partition("\n")[0])
        return named and named[1]

    @property
    def runs_here(self):
        return not self.run_by and not self.code.startswith("# Needs a card")


def blocks(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text("utf-8"))]


def code_in(page, language):
    return [b.code for b in blocks(page) if b.language == language and b.runs_here and not b.file]


def name_of(page):
    return f"{page.parent.name}-{page.stem}" if page.parent.parent == ROOT / "docs" else page.stem


def pages_with(language):
    pages = [page for page in PAGES if code_in(page, language)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


@pytest.mark.ranks(1, 2, initialize=False)
@pages_with("python")
def test_the_python_runs(page, shared_path, monkeypatch):
    from vendor_layers import mpu

    monkeypatch.chdir(shared_path)
    names = {"__name__": "__main__"}
    for index, code in enumerate(code_in(page, "python")):
        if index == 0 or "initialize_model_parallel" in code:  # any other continues a script
            mpu.destroy_model_parallel()
        exec(compile(code, page.name, "exec"), names)
    assert names.keys() & {"vl", "ops", "patching"}


@pages_with("sh")
def test_the_commands_run(page, tmp_path):
    """If a `text` block follows the commands, their output must have its lines but `...`."""
    shutil.copytree(ranks.EXAMPLES, tmp_path / "examples")
    shutil.copy(ROOT / "LICENSE", tmp_path / "book.txt")
    installed = str(tmp_path / "installed")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([installed, os.environ["PYTHONPATH"]]),
        "PIP_TARGET": installed,
        "PIP_NO_BUILD_ISOLATION": "0",  # which is how pip spells "yes"
    }
    output = None
    for block in blocks(page):
        if block.file:
            (tmp_path / block.file).parent.mkdir(exist_ok=True)
            (tmp_path / block.file).write_text(block.code)
        elif block.language == "sh" and block.runs_here:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = ["bash", "-e", "-c", block.code]
            done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=400, **options)
            assert done.returncode == 0, done.stdout
            output = " ".join(done.stdout.split())
            continue
        elif block.language == "text" and output is not None:
            for line in block.code.splitlines():
                assert line == "..." or " ".join(line.split()) in output
        output = None


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_is_left_out(page):
    for block in blocks(page):
        assert block.run_by or block.language in ("python", "sh", "text", "json", "toml")
        if block.run_by:
            file, _, test = block.run_by.partition("::")
            assert test in (ROOT / file).read_text()
        elif block.file:
            commands = "".join(code_in(page, "sh"))
            assert block.file.partition("/")[0] in commands


def test_the_backend_in_the_docs_is_the_one_that_is_certified():
    source = (ranks.EXAMPLES / "numpy_backend" / "numpy_backend.py").read_text()
    assert blocks(ROOT / "docs" / "guides" / "writing-a-backend.md")[0].code == source


def test_the_readmes_have_the_same_code_links_and_figures():
    def outline(page):
        text = page.read_text("utf-8")
        code = [re.sub(r" +# .*", "", block.code) for block in blocks(page)]
        links = [link for link in re.findall(r"\]\((.*?)\)", text) if "README" not in link]
        figures = sorted(re.findall(r"\d+(?:\.\d+)+", text))
        return code, links, figures, re.findall(r"^(?:#+ |\|)", text, re.MULTILINE)

    assert outline(CHINESE) == outline(README)
