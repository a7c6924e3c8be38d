"""Heads: feature maps in, low-resolution logits out."""
