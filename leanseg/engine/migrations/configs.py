"""Updates an older run's config.yaml. It imports nothing, so that config/ can call it."""

from pathlib import Path
from typing import Any


def migrated_config(values: dict[str, Any]) -> dict[str, Any]:
    """Adds each key whose default today is not what a run from before that key did."""
    data = values["data"]
    antialias = data["name"] == "custom" and bool(data.get("longer_side"))
    return values | {"data": {"antialias": antialias} | data}


def predates_tables(config: Path) -> bool:
    """Whether a run is from before runs stored their tables. `data.antialias` came with them."""
    return b"antialias:" not in config.read_bytes()
