"""Reads every pair before training does, and says what is wrong with which file."""
