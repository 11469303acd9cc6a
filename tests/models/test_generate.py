"""`generate`, as a method and as a command. tests/with_judges compares it with transformers."""

import json
import subprocess
import sys
import warnings

import numpy as np
import paddle
import pytest
import ranks
import tokenizers
import tuning
from tiny_models import CONFIGS, PLAIN, filled

from vendor_layers import VendorLayersError, models
from vendor_layers.cli import main
from vendor_layers.errors import FallbackWarning
from vendor_layers.models import prompts
from vendor_layers.models.sampling import Sampling

PROMPTS = [[1, 2, 3, 4], [5], [6, 7, 8, 9, 10, 11, 12]]
REFERENCE = json.loads((ranks.TESTS / "reference" / "smollm2.json").read_text())


@pytest.mark.parametrize("by_layers", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_batch_gives_what_each_prompt_gives_alone_and_without_a_cache(
    kind, by_layers, monkeypatch
):
    if by_layers:
        monkeypatch.setattr("vendor_layers.models.causal_lm.cached_texts", lambda *_: None)
    model, texts = filled(CONFIGS[kind]), [list(prompt) for prompt in PROMPTS]
    for text in texts * 6:
        with paddle.no_grad():
            text.append(int(model([text])[0, -1].argmax()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert model.generate(PROMPTS, 6) == [text[-6:] for text in texts]
        assert model.generate([PROMPTS[0]] * 2, 6) == [texts[0][-6:]] * 2
        options = {"max_new_tokens": 6, "temperature": 2.0, "seed": 3, "stop_tokens": [0, 1, 2]}
        drawn = model.generate(PROMPTS, **options)
        assert drawn == [model.generate([prompt], **options)[0] for prompt in PROMPTS]
    assert drawn != model.generate(PROMPTS, **options | {"seed": 4})


def test_it_follows_the_generation_config_unless_told_otherwise():
    model, seen = filled(PLAIN), []
    (greedy,) = model.generate(PROMPTS[:1], 12)
    stop = next(token for token in greedy if token != greedy[0])
    model.generation_config = {"eos_token_id": [28, stop], "temperature": 9.0, "max_length": 16}
    found = model.generate(PROMPTS[:1], on_token=lambda *pair: seen.append(pair))
    assert found == [greedy[: greedy.index(stop) + 1]] == [[token for _, token in seen]]
    assert model.generate(PROMPTS[:1], stop_tokens=[]) == [greedy]
    assert model.generate(PROMPTS[:1], stop_tokens=[], top_k=9, seed=0) != [greedy]
    model.generation_config["do_sample"] = True
    assert model.generate(PROMPTS[:1], stop_tokens=[], seed=0) != [greedy]
    assert model.generate(PROMPTS[:1], stop_tokens=[], temperature=0) == [greedy]
    assert model.generate(PROMPTS, 0) == [[], [], []] and model.generate([]) == []
    with pytest.raises(VendorLayersError, match="max_length is 16"):
        model.generate([[1] * 16])
    model.generation_config["num_beams"] = 4
    with pytest.raises(VendorLayersError, match=r"num_beams=4.* We have do_sample"):
        model.generate(PROMPTS)


def test_tokens_are_drawn_by_their_probabilities():
    sampling, draws = Sampling.of({}, temperature=0.5, top_k=3), np.random.default_rng(0)
    logits = np.log([1.0, 2.0, 0.5, 3.0])
    drawn = [sampling.rule([0], 0, 4, draws).choose(logits) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(drawn) / 3000, np.array([1, 4, 0, 9]) / 14, atol=0.03)


@pytest.fixture(scope="module")
def smollm2():
    return models.folder_of(REFERENCE["model"])


def test_leftover_truncation_and_padding_are_ignored_and_characters_stay_whole(smollm2, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    ids = backend.encode(text := "灯塔 🗼 keeper").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = models.Tokenizer(tmp_path)
    assert tokenizer.encode(text) == ids
    pieces = list(map(tokenizer.stream(ids), [*ids, None]))
    assert "".join(pieces) == text and "" in pieces[:-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_of_prompts_as_people_save_it(tmp_path, encoding, end):
    wanted = ["Café\u2028au lait", " two "]
    rows = [json.dumps(wanted[0], ensure_ascii=False), json.dumps({"prompt": wanted[1]})]
    for name, (first, second) in {"a.txt": wanted, "a.jsonl": rows}.items():
        (tmp_path / name).write_bytes(end.join([first, "", second, " ", ""]).encode(encoding))
        assert [prompt.text for prompt in prompts.in_file(tmp_path / name)] == wanted


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("misnamed.txt", '{"text": "灯塔"}\n"two"'),
        ("list.json", '[\n "灯塔",\n {"prompt": "two"}\n]'),
        ("plain.txt", "灯塔\ntwo"),
    ],
)
def test_prompts_are_read_as_training_data_is(tmp_path, name, content):
    (tmp_path / name).write_text(content, "gb18030")
    assert [p.text for p in prompts.in_file(tmp_path / name, "gb18030")] == ["灯塔", "two"]


def test_a_template_gets_text_and_tools_and_not_their_json(tmp_path):
    parts, tools = [{"type": "text", "text": text} for text in "ab"], [{"name": "clock"}]
    row = {"messages": [{"role": "user", "content": parts}], "tools": json.dumps(tools)}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (chat,) = prompts.in_file(tmp_path / "a.jsonl")
    assert (chat.messages, chat.tools) == ([{"role": "user", "content": "ab"}], tools)


def test_characters_stay_whole_after_a_prompt_that_ends_in_byte_tokens(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = models.Tokenizer(tmp_path)
    step = tokenizer.stream(tokenizer.encode("谁看守灯塔"))
    assert "".join(map(step, [*tokenizer.encode("是她"), None])) == "是她"


def test_a_folder_beside_the_model_is_told_apart(tmp_path):
    for name in ("merged/config.json", "adapter/adapter_config.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("{}")
    for folder, remedy in ((tmp_path, r"mean .*merged\?"), (tmp_path / "adapter", "--adapter")):
        with pytest.raises(VendorLayersError, match=remedy):
            models.read_config(folder)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prompts absent.txt", "Cannot read absent.txt"),
        ("--prompts latin.txt", "Line 2 of latin.txt is not UTF-8"),
        ("--prompts zero.txt", "Line 1 of zero.txt has a zero byte"),
        ("--prompts blank.jsonl", "Line 1 of blank.jsonl is empty"),
        ("--prompts table.csv", "is a .csv file"),
        ("--prompts empty.jsonl", 'message 1 must have a "content"'),
        ("--prompts answered.jsonl", "ends with the assistant's message"),
        ("--prompts tools.jsonl", '"tools" that are not a list'),
        ("--prompts rows.jsonl", "Line 2 of rows.jsonl must be"),
        ("--prompts rows.jsonl text", "not both"),
        ("--temperature -1 text", "temperature must be"),
        ("--system brief text", "needs --chat"),
        ("--adapter . text", "no adapter_config.json"),
        ("te\udcffxt", "not UTF-8"),
        ("", "The prompt is empty"),
    ],
    ids=ascii,
)
def test_a_mistake_is_one_line(smollm2, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_bytes("One\nCafé".encode("latin-1"))
    (tmp_path / "rows.jsonl").write_text('"One"\n{"question": "Two"}')
    (tmp_path / "zero.txt").write_text("One\0")
    (tmp_path / "blank.jsonl").write_text('{"messages": null, "prompt": ""}')
    (tmp_path / "empty.jsonl").write_text('[{"role": "user", "text": "One"}]')
    (tmp_path / "answered.jsonl").write_text('[{"role": "assistant", "content": "One"}]')
    row = {"messages": [{"role": "user", "content": "One"}], "tools": "a clock"}
    (tmp_path / "tools.jsonl").write_text(json.dumps(row))
    assert main(["generate", str(smollm2), *words.split(" ")]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_a_reader_that_has_enough_ends_the_command_in_silence(tmp_path, monkeypatch):
    monkeypatch.delenv("FLAGS_nccl_nrings", False)  # which an earlier fleet.init has left here
    endless = tuning.write_model(tmp_path / "model", eos_token_id=None)
    command = [sys.executable, "-m", "vendor_layers", "generate", endless, "the"]
    command += ["--max-new-tokens", "100000", "--temperature", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.communicate(timeout=300)[1], process.returncode) == (b"", 141)


@pytest.mark.exhaustive
def test_the_command_gives_the_reference_texts_on_three_ranks(
    smollm2, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("VENDOR_LAYERS_STRICT", "1")
    cases, file = REFERENCE["cases"], tmp_path / "prompts.jsonl"
    assert len(cases[0]["input_ids"]) != len(cases[1]["input_ids"])
    file.write_text("\n".join(json.dumps(case["prompt"]) for case in [*cases, cases[0]]))
    words = f"--prompts {file} --batch 2 --max-new-tokens 16 --ranks 3"
    assert main(["generate", str(smollm2), *words.split()]) == 0
    wanted = [case["greedy_text"] for case in [*cases, cases[0]]]
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == wanted
