"""Expert parallelism: choosing experts for tokens, and taking the tokens to them."""
