"""The version, apart from the package's public names, so that any folder may import it."""

__version__ = "0.1.0"
