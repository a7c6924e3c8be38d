"""Finding and pairing the files of an export, and dividing them into splits."""
