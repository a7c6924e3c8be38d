"""Writes docs/keys.md from the schema: each field's default, and the docstring below it.

python -m scripts.key_table
"""

import json
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from leanseg.config import commands, schema
from leanseg.config.data import CustomDataConfig, DataConfig
from leanseg.config.help import descriptions
from leanseg.engine.memory.planning.recipe import RULES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "keys.md"
INTRODUCTION = """\
<!-- Generated from leanseg/config/ by: python -m scripts.key_table -->
# Keys

These are the schema's defaults. A data set, an experiment or the demo sets some of its own, and
`--cfg` prints the result. With `data=custom`, keys marked † are
[chosen from the data](training.md#defaults-for-your-own-data).
"""
CHOICES_ON = {  # the pages that explain them
    "model": "networks.md",
    "backbone": "networks.md",
    "data": "datasets.md",
    "data.layout": "custom-data.md#layouts",
}
SECTIONS: dict[str, dict[str, Any]] = {
    "The run": {"": schema.Config, "train": schema.TrainConfig},
    "Network": {"model": schema.ModelConfig, "backbone": schema.BackboneConfig}
    | {"bn": schema.NormConfig},
    "Data": {"data": DataConfig},
    "With data=custom": {"data": CustomDataConfig},
    "Optimiser and loss": {"optim": schema.OptimConfig, "loss": schema.LossConfig},
    "Memory": {"memory": schema.MemoryConfig, "fit": commands.FitConfig},
    "After `evaluate.` or `predict.`": {"": commands.ViewsConfig},
    "Other commands": {
        "evaluate": commands.EvaluateConfig,
        "predict": commands.PredictConfig,
        "export": commands.ExportConfig,
        "compare": commands.CompareConfig,
    },
}


def rows(prefix: str, section: Any) -> list[str]:
    """Makes a table row for each field that the class itself documents."""
    defaults = {
        each.name: each.default if each.default_factory is MISSING else each.default_factory()
        for each in fields(section)
    }
    found = []
    for key, meaning in descriptions(prefix, section).items():
        value = defaults["name" if key == prefix else key.rpartition(".")[2]]
        default = json.dumps(value, separators=(",", ":")).strip('"')
        shown = "" if value is None else f"`{default}`"
        mark = "†" if key in RULES else ""
        if key in CHOICES_ON:
            meaning = f"{meaning.partition(' Choices: ')[0]} See [the choices]({CHOICES_ON[key]})."
        found.append(f"| `{key}` | {shown}{mark} | {meaning} |")
    return found


def page() -> str:
    lines = [INTRODUCTION]
    for title, sections in SECTIONS.items():
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [*(row for item in sections.items() for row in rows(*item)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
