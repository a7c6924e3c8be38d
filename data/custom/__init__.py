"""Reads an annotation tool's export as it is. `export.open_export` is the way in."""
