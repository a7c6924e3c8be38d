"""In-place activated batch norm and the fused loss. Needs only torch."""

if __name__ != "leanseg.ops":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.ops")
