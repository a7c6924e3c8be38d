"""Estimates the saving at a size that people train at, which the demo is too small to show."""

from typing import NamedTuple

from leanseg.config.data import crop_size
from leanseg.config.load import load_config
from leanseg.config.schema import Config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.planning.planner import ARMS, Planner
from leanseg.engine.records.summary import Summary
from leanseg.tables import text_table

# In float32, since the cards of this size have no bfloat16.
SETTINGS = (
    *("backbone=resnet50", "data.crop=768", "data.batch=8"),
    *("train.precision=fp32", "train.device=cuda", "memory.budget=11GiB"),
)
TITLES = {"stock": "stock PyTorch", "in-place": "leanseg", "max": "memory.recompute=max"}
FEWEST_STEPS = 100  # a shorter run is a quick trial, to which the estimate would add much


class RealSize(NamedTuple):
    title: str
    rows: list[list[str]]  # the first has the titles
    command: str  # which gives the same figures

    def __str__(self) -> str:
        return f"{self.title}\n{text_table(self.rows, right=(1, 2))}\nFrom: {self.command}"


def is_the_demo(cfg: Config, summary: Summary) -> bool:
    """Whether this is a whole demo run with a baseline, on one rank: more would count DDP."""
    is_whole = summary["steps"] >= FEWEST_STEPS and bool(summary.get("baseline"))
    return cfg.data.name == "demo" and is_whole and summary.get("ranks", 1) == 1


def real_size() -> RealSize:
    """Tabulates the largest batch that fits at SETTINGS, for stock PyTorch and for leanseg."""
    cfg = load_config(SETTINGS)
    planner = Planner(cfg, open_demo(crop_size(cfg.data.crop)))
    planner.present = False  # the card is an imagined one, so a real one is left alone
    asked, room = planner.asked, planner.budget().tensors
    plans = (planner.largest_batch(asked._replace(arm=ARMS[arm]), room) for arm in TITLES)
    batches = [plan.batch if plan else 0 for plan in plans]
    rows = [["", "largest batch", "ratio"]]
    for name, batch in zip(TITLES.values(), batches, strict=True):
        rows.append([name, f"~{batch}", f"~{batch / batches[0]:.1f}" if batches[0] else "-"])
    title = (
        f"Estimated from shapes, not measured: {planner.spec.title}, "
        f"{asked.size}, {planner.precision}, on a GPU of {cfg.memory.budget}."
    )
    return RealSize(title, rows, " ".join(["leanseg fit", *SETTINGS]))
