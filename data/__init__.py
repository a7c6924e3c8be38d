"""Sources, label maps, augmentation and sampling."""

if __name__ != "leanseg.data":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.data")
