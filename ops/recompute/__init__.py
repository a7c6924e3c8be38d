"""Operators that save less for backward, and the tape that rebuilds what was dropped."""
