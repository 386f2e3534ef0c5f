"""The model-independent parts of training: the loop, batching, checkpoints and initialization algorithms."""
