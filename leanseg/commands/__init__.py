"""One module a command: each turns the config into calls to the engine."""
