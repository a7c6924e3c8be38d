"""Finding and reading class tables."""
