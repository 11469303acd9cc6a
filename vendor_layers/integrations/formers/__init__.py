"""The patches that the tables `paddleformers*.json` name."""
