"""The checkpoints of PaddleNLP's `Trainer`."""
