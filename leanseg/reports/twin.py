"""Trains a run's twin, which is the same run with standard batch norm, in a process of its own.

`baseline.py` starts it, and sends its job as the first line of standard input. A further line asks
it to save and stop, and the end of the input means that its parent is dead.
"""

import io
import json
import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leanseg.errors import Stopped, exit_status
from leanseg.signals import StopRequest
from leanseg.startup import import_quickly

if TYPE_CHECKING:
    from leanseg.config.given import Given
    from leanseg.data.source import DataSet

DOES_NOT_FIT, GPU_IS_BUSY = 3, 4  # exit statuses
TRIAL_STEPS = {"cpu": 5, "cuda": 20}  # for baseline=memory


def main() -> int:
    # Off descriptor 0: on Windows, a thread that waits on it blocks the loading of libraries.
    orders = io.FileIO(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on
    job, stop = json.loads(orders.readline()), StopRequest()

    def obey() -> None:  # from before the slow imports, so that no orphan lingers through them
        while orders.readline():
            stop.signal = signal.SIGTERM
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=obey, daemon=True).start()
    import_quickly("leanseg.engine.training.trainer")
    with exit_status() as end:
        end.status = train_twin(job, stop)
    return end.status


def train_twin(
    job: dict[str, Any],
    stop: StopRequest,
    given: "Given | None" = None,
    data_set: "DataSet | None" = None,
) -> int:
    """Trains the twin, and returns an exit status. `given` has the run's Python objects."""
    import torch

    from leanseg.config.data import crop_size
    from leanseg.config.saved import CONFIG_FILE, as_yaml, from_values
    from leanseg.engine.datasets.earlier_runs import training_data
    from leanseg.engine.device import pick_device
    from leanseg.engine.gpu import GpuBusy, within_the_card
    from leanseg.engine.records.checkpoints import checkpoint_files
    from leanseg.engine.records.summary import SUMMARY, remove_summary
    from leanseg.engine.training.trainer import Trainer
    from leanseg.engine.training.world import RunContext, failing_alone, is_lost_rank, join_world
    from leanseg.errors import is_out_of_memory
    from leanseg.files import write_json, write_text

    cfg, folder = replace(from_values(job["config"]), given=given), Path(job["config"]["out"])
    torch.set_num_threads(job["threads"])
    try:
        device = pick_device(cfg)
        world = join_world(device)
        data_set = data_set or training_data(cfg, crop_size(cfg.data.crop), folder.parent)
        world.on_rank_zero(lambda: remove_summary(folder))
        if tables := data_set.tables:
            world.on_rank_zero(lambda: tables.write(folder))
        world.on_rank_zero(lambda: write_text(folder / CONFIG_FILE, as_yaml(cfg)))

        def say(line: str) -> None:  # of a fresh start, the parent has said it all
            if world.is_first and checkpoint_files(folder):
                print(f"Twin: {line}")

        trial = min(cfg.train.steps, TRIAL_STEPS[device.type]) if job["trial"] else None
        context = RunContext(folder, world, stop)
        with failing_alone(), within_the_card(device):
            trainer = Trainer.build(cfg, data_set, context, say, twin_of=folder.parent)
            trainer.fit(trial)
        summary = trainer.summary() | {"baseline": None, "finished": True}
        world.on_rank_zero(lambda: write_json(folder / SUMMARY, summary))
    except GpuBusy:
        return GPU_IS_BUSY
    except Stopped as stopped:
        return stopped.status
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return DOES_NOT_FIT
        if is_lost_rank(error):  # the parents know which one, and why
            return 1
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main())
