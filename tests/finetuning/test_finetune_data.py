"""Which tokens `finetune` learns from a file, and what it refuses before it starts any rank."""

import json
import shutil

import pytest
import tuning
from tuning import END, packed, prose, write_rows

from vendor_layers import models
from vendor_layers.cli import finetune, main

TEXTS = [prose(3 + seed % 17, seed) + f" {seed}" for seed in range(40)]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tuning.write_model(tmp_path_factory.mktemp("tuning") / "model")


def test_every_token_of_a_book_is_scored_once(model, tmp_path):
    book = prose(20_000) + "end\n"
    (tmp_path / "book.txt").write_text(book + " \n\n", "utf-8", newline="\r\n")
    training, held_out = packed(model, tmp_path / "book.txt", tmp_path / "out", "--length 100")
    ids = [*models.Tokenizer(model).encode(book), END]
    pieces = [ids[start : start + 100] for start in range(0, len(ids) - 1, 99)]
    assert sorted(training + held_out) == sorted((p, [-100, *p[1:]]) for p in pieces)
    assert len(held_out) == len(pieces) // 10


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("rows.jsonl", LINES.encode(), ""),
        ("misnamed.txt", LINES.encode(), ""),
        ("windows.jsonl", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"), ""),
        ("joined.jsonl", b"".join(x.encode("utf-8-sig") for x in LINES.splitlines(True)), ""),
        ("chinese.jsonl", LINES.encode("gb18030"), "--encoding gb18030"),
        ("list.json", json.dumps([{"text": t} for t in [" ", *TEXTS]], indent=1).encode(), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_as_people_save_them(model, tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    training, held_out = packed(model, tmp_path / name, tmp_path / "out", options)
    encode = models.Tokenizer(model).encode
    assert sorted(ids for ids, _ in training + held_out) == sorted([*encode(t), END] for t in TEXTS)
    assert len(held_out) == 4


@pytest.fixture
def refusal(model, tmp_path, capsys, monkeypatch):
    """The one line of a command that has started no rank and has changed nothing."""
    monkeypatch.setattr(finetune, "launch", lambda *_, **__: pytest.fail("It started the ranks."))
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])

    def refused(options="", model=model, data=data, out=tmp_path / "new" / "out"):
        before = tuning.files_in(tmp_path)
        assert main(["finetune", str(model), str(data), "--out", str(out), *options.split()]) == 2
        assert tuning.files_in(tmp_path) == before
        assert not (tmp_path / "new").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return refused


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"prompt": "a"}', "It has 'prompt'"),
        (b'{"text": null}', "not a string"),
        (b'{"text": "a", "text": "b"}', "two values"),
        (b'{"text": "caf\xe9"}', "--encoding"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "the role 'gpt'"),
        (b'{"messages": [{"role": "assistant"}]}', '"content"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message of the assistant's"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "no chat template"),
    ],
)
def test_a_bad_row_is_named_by_its_line(refusal, tmp_path, row, cause):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "good"}\n\n' + row + b"\n")
    said = refusal(data=tmp_path / "bad.jsonl")
    assert said.startswith(f"vendor-layers: Line 3 of {tmp_path / 'bad.jsonl'}")
    assert cause in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steps 0", "--steps"),
        ("--steps 2 --epochs 1", "not both"),
        ("--learning-rate nan", "--learning-rate"),
        ("--steps 2 --warmup-steps 3", "only 2 step"),
        ("--length 4096", "2048 positions"),
        ("--full --quantize nf4", "frozen"),
        ("--full --lora-r 4", "--lora-r"),
        ("--ranks 3 --data-parallel 2", "--ranks 2"),
        ("--data-parallel 2 --accumulation 3", "--batch 6"),
        ("--expert-parallel 2", "no experts"),
        ("--pipeline-parallel 3", "2 layers"),
        ("--held-out 1", "--held-out"),
        ("--held-out-data missing.txt", "does not exist"),
        ("--encoding rot13", "not an encoding"),
    ],
)
def test_mistaken_options(refusal, options, cause):
    assert cause in refusal(options)


def test_a_result_that_could_not_be_written_is_refused_first(refusal, model, tmp_path, monkeypatch):
    assert "is a file" in refusal(out=tmp_path / "rows.jsonl")
    assert "within the model's folder" in refusal(out=model / "tuned")
    merged = shutil.copytree(model, tmp_path / "earlier" / "merged")
    assert "not written by this command" in refusal(out=merged.parent)
    assert "would replace" in refusal(model=merged, out=merged.parent)
    (merged / "notes").symlink_to(tmp_path / "rows.jsonl")
    assert "leads out of" in refusal(model=merged)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Make room" in refusal()


def test_the_rank_of_lora_is_not_taken_for_the_ranks(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["finetune", "model", "data", "--out", "out", "--rank", "8"])
    assert "--lora-r for LoRA's rank" in capsys.readouterr().err
