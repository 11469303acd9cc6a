"""Chat templates, sampling and the whole command, against transformers and peft."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import ranks
import tokenizers
import torch
import transformers
from judges import SMOLLM2, loaded

from vendor_layers import VendorLayersError, models
from vendor_layers.cli import main
from vendor_layers.models.sampling import Sampling

CHAT = [{"role": "user", "content": "What is the capital of France? <&> é"}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("No tools.") }}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if loop.index == 2 %}{% break %}{% endif %}
{% endfor %}
{{ tools is none }} {{ strftime_now("%%") }} {{ eos_token if add_generation_prompt }}
"""


def answer(model, tokenizer, **options):
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True), ids.tolist()


def test_the_installed_command_chats_as_transformers_does(tmp_path):
    """`make` installs this checkout in place, so the test installs a wheel of it."""
    root, source, site = ranks.TESTS.parent, tmp_path / "source", tmp_path / "site"
    for name in ("backends", "vendor_layers"):
        shutil.copytree(root / name, source / name, symlinks=True)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(root / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    quickly = os.environ | {"CC": "false"}  # tests/project compiles the kernels
    subprocess.run([*pip, "--target", site, source], check=True, timeout=400, env=quickly)
    shutil.rmtree(source)
    command = [site / "bin/vendor-layers", "generate", SMOLLM2, "--chat", CHAT[0]["content"]]
    options = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": tmp_path, "timeout": 400}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    folder = models.folder_of(SMOLLM2)
    model, tokenizer = (
        loaded(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    text, ids = answer(model, tokenizer, max_new_tokens=64)
    assert "Paris" in text and ids[-1] == tokenizer.eos_token_id
    assert (done.returncode, done.stdout) == (0, text + "\n"), done.stderr


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.folder_of(SMOLLM2))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


def test_the_command_with_an_adapter_on_an_emulated_npu(tiny, tmp_path, capsys):
    (folder, tokenizer), words = tiny, ["--chat", CHAT[0]["content"], "--max-new-tokens", "6"]
    before = answer(model := loaded(folder), tokenizer, max_new_tokens=6)[0]
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    (model := peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    after = answer(model, tokenizer, max_new_tokens=6)[0]
    assert (
        main(["generate", str(folder), *words, "--adapter", str(tmp_path), "--emulate", "npu"]) == 0
    )
    assert capsys.readouterr().out == after + "\n" != before + "\n"


def test_a_refusal_on_the_ranks_is_one_line(tiny, tmp_path, capsys):
    shutil.copytree(tiny[0], folder := tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100)
    assert main(["generate", str(folder), "text", "--quantize", "int8"]) == 2
    out, err = capsys.readouterr()
    assert not out and "model.safetensors" in err and err.count("\n") == 1


@pytest.mark.parametrize("place", ["file", "config", "list"])
def test_a_template_renders_as_in_transformers(tiny, tmp_path, place):
    shutil.copy(tiny[0] / "tokenizer.json", tmp_path)
    config = json.loads((tiny[0] / "tokenizer_config.json").read_text())
    named = [
        {"name": "tool_use", "template": "{{ tools }}"},
        {"name": "default", "template": TEMPLATE},
    ]
    config["chat_template"] = {"file": "x", "config": TEMPLATE, "list": named}[place]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    ours, theirs = models.Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    wanted = theirs.apply_chat_template(CHAT * 3, add_generation_prompt=True, tokenize=False)
    assert ours.render_chat(CHAT * 3, add_generation_prompt=True) == wanted
    tools = [{"name": "clock"}]
    wanted = theirs.apply_chat_template(CHAT, tools=tools, tokenize=False)
    assert ours.render_chat(CHAT, tools=tools) == wanted
    with pytest.raises(VendorLayersError, match="No tools"):
        ours.render_chat([{"role": "tool"}])
    for ours.chat_template in ("{{ messages.append(1) }}", "{{ messages.__class__.__name__ }}"):
        with pytest.raises(VendorLayersError, match="unsafe"):
            ours.render_chat(CHAT)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"legacy": True}),
        ("llama", {"add_prefix_space": False}),
        ("phi3", {}),
        ("mistral", {}),
    ],
    ids=str,
)
def test_a_tokenizer_of_llama_2s_kind_gives_the_same_ids(tmp_path, family, settings):
    """With a token that only its configuration lists."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<0x0A>"]
    vocabulary, changes = {piece: n for n, piece in enumerate(pieces)}, tokenizers.normalizers
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = changes.Sequence([changes.Prepend("▁"), changes.Replace(" ", "▁")])
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    listed = {"7": {"content": "<call>", "normalized": False, "special": False}}
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": listed} | settings
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = models.Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a a</s>\na<call>a", " a", "<s>a"):
        assert ours.encode(text) == theirs.encode(text), text


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_p": 0.8, "top_k": 0},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 9.0},
        {"repetition_penalty": 0.1},
        {"repetition_penalty": 0.1, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 0.01, "suppress_tokens": [5], "begin_suppress_tokens": [6, 7]},
        {"repetition_penalty": 0.01, "eos_token_id": [5, 6, 7, 8], "min_new_tokens": 3},
    ],
    ids="-".join,
)
def test_the_generation_config_means_the_same(tiny, tmp_path, settings):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny[0] / name, tmp_path)
    settings = {"max_new_tokens": 8, "eos_token_id": 2} | settings
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    ours, prompt = models.from_pretrained(tmp_path), [5, 6, 7, 8, 9, 10]
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    theirs = loaded(tmp_path).generate(torch.tensor([prompt]), **options)
    if not settings.get("do_sample"):
        assert ours.generate([prompt]) == theirs.sequences[:, len(prompt) :].tolist()
        return
    sampling, logits = Sampling.of(ours.generation_config), theirs.logits[0][0].numpy()
    rule = sampling.rule(prompt, 0, len(logits), np.random.default_rng(0))
    rule.choose(logits)  # which applies the penalties
    found, (ids, probabilities) = np.zeros(len(logits)), rule.candidates(logits)
    found[ids] = probabilities
    np.testing.assert_allclose(found, theirs.scores[0][0].softmax(0), atol=1e-6)


def test_the_python_of_the_manual(capsys):
    page = (ranks.TESTS.parent / "docs/reference/models.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out == "The capital of France is Paris.\n"
