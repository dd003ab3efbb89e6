"""The model families, sharded: checkpoints, layers, and the decoder that they add up to."""
