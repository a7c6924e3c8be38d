"""Reads and checks labelled images, and turns them into training samples."""

if __name__ != "leanseg.data":  # a second name would make a second copy of every class
    raise ImportError("import this package as leanseg.data")
