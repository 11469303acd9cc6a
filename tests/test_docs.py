"""Runs the docs' examples. Those for PaddleNLP run in its own environment."""

import re
import subprocess
import sys

import pytest
import ranks

ROOT = ranks.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(examples(page))
        if page.stem != "paddlenlp"
    ],
)
def test_an_example_runs(tmp_path, code):
    script = tmp_path / "example.py"
    script.write_text(code)
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=120)
    if "get_world_size()" in code:
        ranks.run(script, 2)


def test_the_backend_in_the_docs_is_the_one_that_is_certified():
    source = (ranks.EXAMPLES / "numpy_backend" / "numpy_backend.py").read_text()
    assert examples(ROOT / "docs" / "writing-a-backend.md") == [source]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
