"""Finds and parses class tables, and gives the classes their ids."""
