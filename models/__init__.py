"""Backbones and heads: images in, logits out."""

if __name__ != "leanseg.models":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.models")
