"""From the config to the objects of the engine, which never sees it."""
