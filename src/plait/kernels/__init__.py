"""Each operation twice, with one signature: `reference` in PyTorch and `gpu` in Triton."""
