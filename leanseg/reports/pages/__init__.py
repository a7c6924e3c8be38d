"""The HTML pages that the commands write. Each is one file, and needs no network or script."""
