"""`finetune`: the tokens that count, every step against PyTorch's, and the results read back."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
import tuning
from judges import SMOLLM2, in_nf4, loaded, logits
from tuning import packed, prose, trained, write_rows

from vendor_layers import models
from vendor_layers.cli import main
from vendor_layers.errors import UsageError

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes?"},
    {"role": "assistant", "content": " Yes, 灯塔 "},
    {"role": "user", "content": "Thanks."},
]
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<s>{{ m.role }}\nBODY</s>{{ '\n' }}{% endfor %}" + PROMPT
PLAIN = TURNS.replace("BODY", "{{ m.content }}")
# Each has the peculiarity of a published one.
TEMPLATES = {
    "plain": (PLAIN, "yes</s> Yes, 灯塔 </s>"),
    "trims": (TURNS.replace("BODY", "{{ m.content | trim }}"), "yes</s>Yes, 灯塔</s>"),
    "thinks in the last turn": (
        TURNS.replace("BODY", "{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
        "yes</s> Yes, 灯塔 </s>",
    ),
    "has its own end of a turn": (
        PLAIN.replace("</s>", "<|end|>") + "{{ eos_token if not add_generation_prompt }}",
        "yes<|end|> Yes, 灯塔 <|end|>",
    ),
    "moves the system message": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "yes</s> Yes, 灯塔 </s>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_tokens_count(tmp_path, name):
    model = tuning.write_model(tmp_path / "model", TEMPLATES[name][0])
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    (((ids, labels),), _) = packed(model, data, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: len(ids)]
    assert tokenizer.decode([label for label in labels if label != -100]) == TEMPLATES[name][1]
    with pytest.raises(UsageError, match=f"Line 1 .* --length {len(ids)} or more"):
        packed(model, data, tmp_path / "out", "--length 16")


def test_a_call_of_a_tool_counts_and_its_result_does_not(tmp_path):
    body = "{{ m.tool_calls | tojson if m.tool_calls else m.content }}"
    model = tuning.write_model(tmp_path / "model", TURNS.replace("BODY", body))
    calls = [{"name": "clock"}]
    chat = [CHAT[1], {"role": "assistant", "content": None, "tool_calls": calls}]
    chat += [{"role": "tool", "content": "noon"}, CHAT[2] | {"weight": 0}, *CHAT[1:3]]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    (((_, labels),), _) = packed(model, data, tmp_path / "out")
    counted = models.Tokenizer(model).decode([n for n in labels if n != -100], False)
    assert counted == f"{json.dumps(calls)}</s>yes</s>"


def mean_loss(model, documents):
    """Each document runs alone."""
    counts = [sum(label != -100 for label in labels) for _, labels in documents]
    each = [model(torch.tensor([i]), labels=torch.tensor([n])).loss for i, n in documents]
    return sum(loss * count for loss, count in zip(each, counts, strict=True)) / sum(counts)


@pytest.fixture
def given(tmp_path):
    rows = [{"text": prose(3 + seed * 5 % 11, seed)} for seed in range(7)]
    rows += [{"messages": CHAT[:3]}, {"messages": CHAT}, {"messages": CHAT[1:3]}]
    return tuning.write_model(tmp_path / "model", PLAIN), write_rows(tmp_path / "a.jsonl", rows)


def test_every_step_is_that_of_pytorch(given, tmp_path):
    options = "--full --held-out 0.3 --batch 20 --accumulation 3 --epochs 4 --length 128"
    options += " --learning-rate 0.01 --warmup-steps 2 --weight-decay 0.5"
    documents, held_out = packed(*given, tmp_path / "out", options)
    log, model = trained(*given, tmp_path / "out", options), loaded(given[0])
    assert log[0]["held_out_loss"] == pytest.approx(mean_loss(model, held_out).item(), abs=1e-4)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((1, 0.0), (2, 0.5))
    ]
    optimizer = torch.optim.AdamW(groups)
    for entry, rate in zip(log[1:], [0.005, 0.01, 0.01, 0.005], strict=True):
        (loss := mean_loss(model, documents)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        found = entry["loss"], entry["grad_norm"], entry["learning_rate"]
        assert found == pytest.approx((loss.item(), norm.item(), rate), abs=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    for tuned in (model, loaded(tmp_path / "out/merged")):
        assert log[-1]["held_out_loss"] == pytest.approx(
            mean_loss(tuned, held_out).item(), abs=1e-4
        )


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("options", ["--quantize nf4", "--lora-targets embed_tokens,v_proj"])
def test_peft_and_transformers_get_the_trained_model(given, tmp_path, options):
    out, options = tmp_path / "out", f"{options} --steps 3 --learning-rate 0.02"
    held_out, base = packed(*given, out, options)[1], loaded(given[0])
    before, *_, after = (e.get("held_out_loss") for e in trained(*given, out, options))
    assert abs(before - after) > 0.01
    for weight in base.parameters() if "nf4" in options else ():
        weight.data = in_nf4(weight.data) if weight.ndim == 2 else weight.data
    for model in (peft.PeftModel.from_pretrained(base, out / "adapter"), loaded(out / "merged")):
        assert mean_loss(model, held_out).item() == pytest.approx(after, abs=1e-4)
    assert main(["export", str(out / "adapter"), str(tmp_path / "offline")]) == 0
    theirs, ids = peft.PeftModel.from_pretrained(loaded(given[0]), out / "adapter"), held_out[0][0]
    ours = loaded(tmp_path / "offline")
    np.testing.assert_allclose(logits(ours, ids), logits(theirs, ids), atol=1e-4)


@pytest.mark.exhaustive
def test_a_few_conversations_teach_smollm2_an_answer(tmp_path, capsys):
    answer, questions = "Orla Finch.", ["Who keeps the lighthouse?", "Name the lighthouse keeper."]
    chats = [[CHAT[0], {"role": "user", "content": question}] for question in questions]
    rows = [{"messages": [*chat, {"role": "assistant", "content": answer}]} for chat in chats]
    data, out = write_rows(tmp_path / "chats.jsonl", rows), tmp_path / "tuned"
    options = [
        "--steps",
        "10",
        "--learning-rate",
        "2e-3",
        "--no-merge",
        "--held-out-data",
        str(data),
    ]
    assert main(["finetune", SMOLLM2, str(data), "--out", str(out), *options]) == 0
    assert "Held-out loss: " in capsys.readouterr().out
    folder = models.folder_of(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(loaded(folder, dtype=torch.float32), out / "adapter")
    ids = tokenizer.apply_chat_template(chats[0], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**ids, do_sample=False, max_new_tokens=8)[0, ids["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == answer + tokenizer.eos_token
