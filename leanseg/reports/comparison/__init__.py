"""A run against its baseline, and several runs against each other."""
