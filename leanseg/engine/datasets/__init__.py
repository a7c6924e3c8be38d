"""Opens and checks the data that a config names."""
