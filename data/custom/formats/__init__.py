"""Reads each annotation format. Its `detect` is given a `Survey` and returns a `Detected`."""
