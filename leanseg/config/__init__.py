"""The typed schema of the config, and its loading through Hydra."""
