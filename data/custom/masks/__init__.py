"""Turns the values and colours that are stored in mask files into class ids."""
