"""Writes a run's log: metrics.jsonl, the same records as TensorBoard events, and overlays.jpg."""

import io
import json
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import PIL.Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from leanseg.engine.records.scores import BY_CLASS
from leanseg.files import atomic_file, writing

METRICS = "metrics.jsonl"
CHARTS = {  # key -> tag, and the unit to divide by
    "loss": ("train/loss", 1),
    "lr": ("train/lr", 1),
    "gradient_norm": ("train/gradient_norm", 1),
    "step_seconds": ("time/step_seconds", 1),
    "data_wait_seconds": ("time/data_wait_seconds", 1),
    "peak_bytes": ("memory/peak_MiB", 2**20),
    "activation_bytes": ("memory/activation_MiB", 2**20),
    "val_miou": ("val/mIoU", 1),
    "val_dice": ("val/Dice", 1),
}


class RunLog(AbstractContextManager["RunLog"]):
    """The open log of a run. `listener` gets each record once it is written.

    A checkpoint records the files' `lengths`, and a resume cuts them back to those, so no step is
    missing or repeated. SummaryWriter cannot do that, and its thread would hide a full disk.
    """

    def __init__(
        self,
        run: Path,
        label: str,
        lengths: dict[str, int] | None = None,
        listener: Callable[[dict[str, Any]], object] = lambda _: None,
    ) -> None:
        self.run, self._listener = run, listener
        with writing(run):
            for name, size in self._sizes().items():
                if not (length := (lengths or {}).get(name)):
                    (run / name).unlink()
                elif length < size:
                    os.truncate(run / name, length)
            # A new event file, since an open TensorBoard remembers how far it has read the old.
            events = run / "tensorboard" / label / f"events.out.tfevents.{time.time():.6f}.leanseg"
            events.parent.mkdir(parents=True, exist_ok=True)
            self._lines, self._events = open(run / METRICS, "ab"), open(events, "ab")  # noqa: SIM115
            self._write_event(file_version="brain.Event:2")

    def __exit__(self, *_: object) -> None:
        for file in (self._lines, self._events):
            with suppress(OSError):  # all is flushed, or else the failure has been reported
                file.close()

    def write(self, record: dict[str, Any]) -> None:
        """Logs a training step, which has `step`, or a validation, which has `val_step`."""
        with writing(self.run / METRICS):
            self._lines.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            self._lines.flush()
        known = (key for key in CHARTS if record.get(key) is not None)
        scalars = {CHARTS[key][0]: record[key] / CHARTS[key][1] for key in known}
        for key, title in BY_CLASS.items():
            scalars |= {f"val_{title}/{c}": x for c, x in record.get(f"val_{key}", {}).items()}
        values = [Summary.Value(tag=t, simple_value=x) for t, x in scalars.items() if x is not None]
        step = record.get("step", record.get("val_step"))
        self._write_event(step=step, summary=Summary(value=values))
        self._listener(record)

    def write_picture(self, step: int, sheet: PIL.Image.Image) -> None:
        sheet.save(jpeg := io.BytesIO(), "JPEG", quality=95)
        size = {"height": sheet.height, "width": sheet.width}
        image = Summary.Image(colorspace=3, encoded_image_string=jpeg.getvalue(), **size)
        value = Summary.Value(tag="val/image_label_prediction", image=image)
        self._write_event(step=step, summary=Summary(value=[value]))
        with atomic_file(self.run / "overlays.jpg") as file:
            file.write(jpeg.getvalue())

    def sync(self) -> dict[str, int]:
        """Puts the files on the disk, and returns their lengths."""
        with writing(self.run / METRICS):
            for file in (self._lines, self._events):
                os.fsync(file.fileno())
        return self._sizes()

    def _sizes(self) -> dict[str, int]:
        paths = [*self.run.glob(METRICS), *self.run.glob("tensorboard/*/events.out.tfevents.*")]
        return {path.relative_to(self.run).as_posix(): path.stat().st_size for path in paths}

    def _write_event(self, **fields: Any) -> None:
        with writing(self.run / "tensorboard"):
            event = Event(wall_time=time.time(), **fields)
            RecordWriter(self._events).write(event.SerializeToString())
            self._events.flush()


def read_records(run: Path) -> list[dict[str, Any]]:
    """Reads the whole lines of a run's metrics.jsonl. A kill may have cut off the last."""
    with open(run / METRICS, "rb") as lines:
        return [json.loads(line) for line in lines if line.endswith(b"\n")]
