"""From train.monitor and train.patience to a score that the data can give."""

from leanseg.config.schema import TrainConfig
from leanseg.data.check.problems import counted
from leanseg.data.io.text import printable
from leanseg.data.io.windows import histogram
from leanseg.data.source import DataSet
from leanseg.engine.records.scores import Monitor
from leanseg.errors import UserError


def checked_monitor(name: str, data_set: DataSet) -> Monitor:
    """For a class, it reads validation masks up to the first that has it."""
    monitor, val = Monitor.among(data_set.classes, name), data_set.val
    if monitor.of_class is None:
        return monitor
    label = data_set.classes.index(monitor.of_class)
    if not any(histogram(val.load_mask(index))[label] for index in range(len(val))):
        raise UserError(
            printable(
                f"train.monitor={name}, but no pixel of the validation split has that class, so "
                "its IoU cannot choose the best weights. Put images with it in that split, or "
                "monitor another class, miou or dice."
            )
        )
    return monitor


def idle_patience(train: TrainConfig) -> str | None:
    """A note, if the run is too short for it. The first validation is always a gain."""
    before_the_end = (train.steps - 1) // train.validate_every if train.validate_every else 0
    if not train.patience or before_the_end > train.patience:
        return None
    return (
        f"train.patience={train.patience} cannot stop this run, which has "
        f"{counted(before_the_end, 'validation')} before its last step. Validate more often with "
        "train.validate_every."
    )
