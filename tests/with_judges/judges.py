"""What the comparisons with transformers, peft and bitsandbytes share."""

import numpy as np
import torch
import transformers
from bitsandbytes import functional

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)  # idle threads spin, and other tests run beside these
torch._dynamo.config.disable = True  # bitsandbytes would compile for each shape


def loaded(folder, kind=transformers.AutoModelForCausalLM, **options):
    """It must find a place for every tensor, and a tensor for every place."""
    model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


@torch.no_grad()
def logits(model, ids):
    return model.eval()(torch.tensor(np.asarray(ids))[None]).logits[0].numpy()


def in_nf4(weight):
    """Of an `[out, in]` tensor."""
    return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
