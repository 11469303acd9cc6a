"""A Trainer recipe that knows nothing of vendor_layers.

Its arguments are the model's folder, and JSON for `TrainingArguments` and for the configuration.
"""

import json
import sys

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.trainer import Trainer, TrainingArguments

folder, options, changes = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
rows = np.random.default_rng(0).integers(1, 64, (12, 9))
data = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]


class InOrder(Trainer):
    def _get_train_sampler(self):
        """Trainer shuffles one way in one process, and another way in several."""
        size = self.args.per_device_train_batch_size
        place = self.args.dataset_world_size, self.args.dataset_rank
        return paddle.io.DistributedBatchSampler(self.train_dataset, size, *place)


defaults = {
    "device": paddle.get_device().partition(":")[0],
    "max_steps": 3,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "evaluation_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
arguments = TrainingArguments(f"{folder}/output", **defaults | options)
config = transformers.LlamaConfig.from_pretrained(folder)
config.update(changes)
config.tensor_parallel_degree = max(arguments.tensor_parallel_degree, 1)
config.tensor_parallel_rank = arguments.tensor_parallel_rank
kind = "LlamaForCausalLM" + "Pipe" * (arguments.pipeline_parallel_degree > 1)
dtype = "bfloat16" if arguments.bf16 else "float32"
model = getattr(transformers, kind).from_pretrained(folder, config=config, dtype=dtype)
InOrder(model=model, args=arguments, train_dataset=data, eval_dataset=data[:4]).train()
