"""Records as files that people copy and damage, and the two commands."""

import dataclasses
import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import paddle
import pytest
import ranks
import recorded_runs as runs
from paddle import nn
from recorded_runs import Model, assert_agree, place, recorded

import vendor_layers as vl
from vendor_layers import cli
from vendor_layers.diagnostics.alignment import folder
from vendor_layers.errors import RecordError

NAME = '<script>&"\x1b[2J'


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("right"))


def command(capsys, *words):
    status = cli.main(list(map(str, words)))
    return status, *capsys.readouterr()


def test_the_command_needs_no_paddle_and_takes_the_one_file(right, tmp_path):
    assert [path.name for path in right.iterdir()] == [folder.WHOLE]
    shutil.copy(right / folder.WHOLE, tmp_path / "from the card")
    code = "import sys; sys.modules['paddle'] = None; from vendor_layers.cli import main; main()"
    words = [sys.executable, "-c", code, "compare", right, tmp_path / "from the card"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert done.stdout.startswith("The records agree in 2 step(s)"), done.stderr
    assert "copies of one record" in done.stdout


def test_the_status_the_json_and_the_drawing(tmp_path, capsys):
    for name, factor in (("a", 1.0), ("b", float("nan")), ("c", 1.001)):
        (model := Model()).add_sublayer(NAME, nn.Identity())
        model.through = lambda block, x, m=model, f=factor: block(getattr(m, NAME)(x * f))
        recorded(tmp_path / name, model)
    a, b, c = (tmp_path / name for name in "abc")
    assert command(capsys, "compare", a, c)[0] == 1
    assert command(capsys, "compare", a, c, "--tolerance-factor", 100)[0] == 0
    assert command(capsys, "compare", a, c, "--tolerance-factor", "nan")[0] == 2
    status, text, _ = command(capsys, "compare", a, b)
    assert status == 1 and "are NaN" in text and "\x1b" not in text

    status, text, _ = command(capsys, "compare", a, b, "--json", "--draw", tmp_path / "d.svg")
    data = json.loads(text, parse_constant=pytest.fail)
    assert (status, data["agree"], data["first"]["step"], data["first"]["size"]) == (
        1,
        False,
        1,
        None,
    )
    assert {x["verdict"] for x in data["measurements"]} == {"agrees", "differs"}
    image = ElementTree.parse(tmp_path / "d.svg").getroot()
    assert {x.tag.partition("}")[2] for x in image.iter()} == {"svg", "g", "rect", "text", "title"}
    texts = {x.text for x in image.iter()}
    assert {'<script>&"\\x1b[2J', "blocks.1.up", "step 2", "not finite"} <= texts

    for target in (a / folder.WHOLE, tmp_path / "no" / "d.svg"):
        status, _, error = command(capsys, "compare", a, a, "--draw", target)
        assert status == 2 and "drawing" in error
    assert_agree(a, a)


def edited(change):
    def edit(data):
        change(document := json.loads(gzip.decompress(data)))
        return gzip.compress(json.dumps(document).encode())

    return edit


def first_output(document):
    return document["record"]["steps"][0]["fingerprints"]["output"]["head"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: data[:-3], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:900] + bytes(50) + data[950:], "is damaged"),
        (lambda data: b"\x80\x04a pickle", "is not a record"),
        (lambda data: gzip.compress(b"[1]"), "is not a record"),
        (lambda data: gzip.compress(b"[" * 10**5), "is damaged"),
        (lambda data: gzip.compress(b" " * 2**21), "unpacks to more than 1 MiB"),
        (edited(lambda d: d.update(version=2)), "format version 2"),
        (edited(lambda d: d["record"].pop("job")), "is damaged"),
        (edited(lambda d: d["record"]["layers"].pop("head")), "is damaged"),
        (edited(lambda d: first_output(d).update(count="7")), "is damaged"),
        (edited(lambda d: first_output(d).update(total=float("nan"))), "is damaged"),
        (edited(lambda d: first_output(d)["projections"].pop()), "is damaged"),
    ],
)
def test_a_damaged_file_is_named(right, tmp_path, capsys, monkeypatch, damage, message):
    monkeypatch.setattr(folder, "_MOST_BYTES", 2**20)
    (tmp_path / folder.WHOLE).write_bytes(damage((right / folder.WHOLE).read_bytes()))
    status, _, error = command(capsys, "compare", right, tmp_path)
    assert status == 2 and message in error and str(tmp_path / folder.WHOLE) in error


def test_a_file_that_a_browser_has_unpacked_is_read(right, tmp_path):
    (tmp_path / "record.json").write_bytes(gzip.decompress((right / folder.WHOLE).read_bytes()))
    assert_agree(right, tmp_path / "record.json")


def as_rank(right, path, rank, count, has_ended=False, **changes):
    record = dataclasses.replace(folder.read(right), rank=rank, ranks=count, **changes)
    folder.write(path, dataclasses.replace(record, coordinates={"batch": rank}), has_ended)


def test_missing_and_mixed_ranks_are_refused(right, tmp_path):
    for path, message in ((tmp_path / "no", "There is no record"), (tmp_path, "holds no record")):
        with pytest.raises(RecordError, match=message):
            vl.compare(right, path)
    as_rank(right, tmp_path, 0, 2, has_ended=True)
    with pytest.raises(RecordError, match="1 of the job's 2 ranks, and none of rank 1"):
        vl.compare(right, tmp_path)
    for changes in ({"job": "another"}, {"began": 4e9}):
        as_rank(right, tmp_path, 1, 2, has_ended=True, **changes)
        with pytest.raises(RecordError, match="mixes the files of different runs"):
            vl.compare(right, tmp_path)
    as_rank(right, tmp_path, 1, 2, has_ended=True)
    assert [path.name for path in tmp_path.iterdir()] == [folder.WHOLE]
    assert_agree(right, tmp_path)


def test_a_new_record_replaces_all_of_an_older_one_and_nothing_else(right, tmp_path):
    for rank in range(3):
        as_rank(right, tmp_path, rank, 4, job="older")
    (tmp_path / folder.WHOLE).write_bytes((right / folder.WHOLE).read_bytes()[:300])
    (tmp_path / "notes.txt").write_text("mine")
    assert_agree(right, recorded(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", folder.WHOLE]


@pytest.mark.parametrize("name", ["model.pdparams", folder.WHOLE, ""])
def test_what_is_not_a_record_is_never_overwritten(tmp_path, capsys, name):
    (file := tmp_path / "target" / name).parent.mkdir(exist_ok=True)
    file.write_bytes(content := gzip.compress(b"precious"))
    with pytest.raises(RecordError, match="Name a"):
        vl.record(tmp_path / "target")
    status, _, error = command(capsys, "run", "--record", tmp_path / "target", __file__)
    assert status == 2 and "Name a" in error
    assert file.read_bytes() == content


@pytest.mark.parametrize("words", ["--record-steps 2", "--record x --record-steps 0", "--record="])
def test_wrong_options_are_refused(words, capsys):
    status, _, error = command(capsys, "run", *words.split(), __file__)
    assert status == 2 and "--record" in error


def test_a_large_models_record_is_a_few_megabytes(tmp_path):
    """The size depends on the number of layers alone. Llama-70B has 1,044, and 723 parameters."""
    paddle.seed(0)
    model = nn.Sequential(
        *(nn.Linear(8, 8, nn.initializer.Normal(0, 0.37), False) for _ in range(80))
    )
    optimizer = runs.adamw(model)
    with vl.record(tmp_path):
        for _ in range(3):
            model(paddle.randn([4, 8])).square().mean().backward()
            optimizer.step()
    assert len(folder.read(tmp_path).steps[2].of("update")) == 80
    assert (tmp_path / folder.WHOLE).stat().st_size * 1044 / 80 < 2 * 2**20


SCRIPT = """
import os, signal, sys
import paddle
import recorded_runs as runs

def data(step):
    if step == 2 and paddle.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return runs.batch(step)

os.chdir("/")
runs.train(runs.Model(), steps=range(3), data=data)
"""


def test_the_launcher_keeps_what_a_killed_rank_had_recorded(right, tmp_path, capfd, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{ranks.variables()['PYTHONPATH']}")
    status, _, error = command(capfd, "run", "--ranks", 2, "--record", "killed", "script.py")
    assert status == 137 and "recorded 1 step(s) in killed. The record is incomplete" in error
    assert [path.name for path in Path("killed").iterdir()] == [folder.WHOLE]
    result = vl.compare(right, "killed")
    assert place(result)[0] == "incomplete" and "killed" in result.headline
    assert any(x.kind == "update" and x.verdict == "agrees" for x in result.measurements)
