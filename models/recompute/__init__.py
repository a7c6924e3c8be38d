"""Which tensors a model drops, and how its layers run so that they can be rebuilt."""
