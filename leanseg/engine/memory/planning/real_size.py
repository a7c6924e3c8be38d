"""Measures and estimates the saving at larger sizes, since the demo is too small to show it."""

from typing import NamedTuple

from leanseg.config.data import crop_size
from leanseg.config.load import load_config
from leanseg.config.schema import Config
from leanseg.data.demo import open_demo
from leanseg.engine.memory.planning.planner import ARMS, Planner
from leanseg.engine.records.summary import Summary
from leanseg.sizes import format_size
from leanseg.tables import text_table

# In float32, since the cards of this size have no bfloat16.
SETTINGS = (
    *("backbone=resnet50", "data.crop=768", "data.batch=8"),
    *("train.precision=fp32", "train.device=cuda", "memory.budget=11GiB"),
)
# Large enough for activations to be most of the memory, and small enough for any laptop.
MEASURED = "backbone=resnet18", "model=deeplab_plus", "data.crop=384", "data.batch=8"
TITLES = {"stock": "stock PyTorch", "in-place": "leanseg", "max": "memory.recompute=max"}
FEWEST_STEPS = 100  # a shorter run is a quick trial, to which the estimate would add much


class RealSize(NamedTuple):
    measured_title: str
    measured: list[list[str]]
    title: str
    rows: list[list[str]]  # the first has the titles
    command: str  # which gives the same figures

    def __str__(self) -> str:
        figures = range(1, len(self.measured[0]))
        measured = f"{self.measured_title}\n{text_table(self.measured, right=figures)}"
        estimated = f"{self.title}\n{text_table(self.rows, right=(1, 2))}"
        return f"{measured}\n\n{estimated}\nFrom: {self.command}"


def is_the_demo(cfg: Config, summary: Summary) -> bool:
    """Whether this is a whole demo run with a baseline, on one rank: more would count DDP."""
    is_whole = summary["steps"] >= FEWEST_STEPS and bool(summary.get("baseline"))
    return cfg.data.name == "demo" and is_whole and summary.get("ranks", 1) == 1


def _real_steps(device: str) -> tuple[str, list[list[str]]]:
    """Makes a real step at the size of MEASURED with each option, and tabulates its memory."""
    cfg = load_config([*MEASURED, f"train.device={device}"])
    planner = Planner(cfg, open_demo(crop_size(cfg.data.crop)))
    plans = [planner.asked._replace(arm=ARMS[arm]) for arm in TITLES]
    fits = planner.fits(plans[0], planner.budget().tensors)  # or Linux might end the process
    steps = list(filter(None, map(planner.measure, plans))) if fits else []
    if len(steps) < len(plans):
        return "Too little memory is free to measure larger steps.", [[""]]
    rows = [["", "peak", "ratio", "activations", "ratio"]]
    for name, step in zip(TITLES.values(), steps, strict=True):
        pairs = zip(step, steps[0], strict=True)
        rows.append([name, *(x for a, b in pairs for x in (format_size(a), f"{a / b:.2f}"))])
    return f"Measured in real steps: {planner.spec.title}, {plans[0]}, {planner.precision}.", rows


def real_size(device: str) -> RealSize:
    """Tabulates real steps on `device`, and the largest batch that would fit at SETTINGS."""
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
    return RealSize(*_real_steps(device), title, rows, " ".join(["leanseg fit", *SETTINGS]))
