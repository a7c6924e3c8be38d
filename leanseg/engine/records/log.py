"""metrics.jsonl, and the same records as TensorBoard events."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from leanseg.engine.records.scores import BY_CLASS
from leanseg.files import writing

Listener = Callable[[dict[str, Any]], None]  # gets each record, once it is written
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


class RunLog:
    """A checkpoint records the files' lengths, and a resume cuts them back to those: so no step
    is missing or repeated. SummaryWriter cannot do that, and its thread would hide a full disk.
    """

    def __init__(
        self,
        run: Path,
        label: str,
        lengths: dict[str, int] | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.run, self._listener = run, listener
        with writing(run):
            for path in self._files():
                length = (lengths or {}).get(path.relative_to(run).as_posix(), 0)
                if length == 0:
                    path.unlink()
                elif length < path.stat().st_size:
                    os.truncate(path, length)
            # A new event file, since an open TensorBoard remembers how far it has read the old.
            events = run / "tensorboard" / label / f"events.out.tfevents.{time.time():.6f}.leanseg"
            events.parent.mkdir(parents=True, exist_ok=True)
            self._lines = open(run / METRICS, "ab")  # noqa: SIM115
            self._events = open(events, "ab")  # noqa: SIM115
            self._write_event(file_version="brain.Event:2")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._lines, self._events):
            with suppress(OSError):  # all is flushed, or else the failure has been reported
                file.close()

    def write(self, record: dict[str, Any]) -> None:
        """A training step has `step`; a validation has `val_step`."""
        scalars = {
            tag: record[key] / unit
            for key, (tag, unit) in CHARTS.items()
            if record.get(key) is not None
        }
        for key, title in BY_CLASS.items():
            for name, score in record.get(f"val_{key}", {}).items():
                if score is not None:
                    scalars[f"val_{title}/{name}"] = score
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        with writing(self.run / METRICS):
            self._lines.write(json.dumps(record, allow_nan=False).encode() + b"\n")
            self._lines.flush()
        step = record["step"] if "step" in record else record["val_step"]
        self._write_event(step=step, summary=Summary(value=values))
        if self._listener:
            self._listener(record)

    def write_picture(self, step: int, encoded: bytes, height: int, width: int) -> None:
        image = Summary.Image(
            height=height, width=width, colorspace=3, encoded_image_string=encoded
        )
        value = Summary.Value(tag="val/image_label_prediction", image=image)
        self._write_event(step=step, summary=Summary(value=[value]))

    def sync(self) -> dict[str, int]:
        """Puts the files on the disk, and returns their lengths."""
        with writing(self.run / METRICS):
            for file in (self._lines, self._events):
                os.fsync(file.fileno())
        return {p.relative_to(self.run).as_posix(): p.stat().st_size for p in self._files()}

    def _files(self) -> list[Path]:
        return [*self.run.glob(METRICS), *self.run.glob("tensorboard/*/events.out.tfevents.*")]

    def _write_event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields)
        with writing(self.run / "tensorboard"):
            RecordWriter(self._events).write(event.SerializeToString())
            self._events.flush()


def read_records(run: Path) -> list[dict[str, Any]]:
    return list(each_record(run))


def each_record(run: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a run's metrics.jsonl: a kill may have cut off the last."""
    with open(run / METRICS, "rb") as lines:
        yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
