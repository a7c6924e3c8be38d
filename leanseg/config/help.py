"""The text of `--help`. It lives apart from the commands, so that it imports nothing heavy."""

import ast
import functools
import inspect
import textwrap
from dataclasses import is_dataclass
from itertools import pairwise

from leanseg import choices
from leanseg.config.data import CustomDataConfig
from leanseg.config.schema import Config

OVERVIEW = """\
usage: leanseg COMMAND [key=value ...]

DeepLab training in a fraction of the memory, with in-place activated batch norm.

commands:
{commands}

`leanseg train` alone runs a demo that needs no download.
`leanseg COMMAND --help` lists a command's keys. `leanseg --version` prints the version."""

OPTIONS = """\
options:
  --cfg [job|hydra|all]  print every key with its value, and stop; also --resolve, --package KEY
  --info [TOPIC]         print how Hydra composes the config: defaults, searchpath, plugins, ...
  --config-dir DIR       also look in DIR for group files, such as DIR/experiment/mine.yaml
  --config-path DIR      start from DIR/config.yaml: your own, or a run's, which repeats the run
  --config-name NAME     start from NAME.yaml instead
  -m, --multirun         one run for each combination of values such as seed=0,1,2, then a table;
                         also with hydra/launcher=joblib or hydra/sweeper=optuna, if installed
  -h, --help             show this text"""

COMMANDS = {  # the overview lists the first line of each
    "train": """\
Train a model, and report its memory, time and mIoU against standard batch norm.
The run's report.html has those, its curves, and its best and worst predictions.

examples:
  leanseg train                                        the demo: no download
  leanseg train data=custom data.root=my_export        fine-tune on your own data
  leanseg train experiment=camvid_cpu data.root=CamVid
  leanseg train resume=runs/my_run                     continue exactly where it stopped
  leanseg train --config-path runs/my_run out=runs/2   repeat it
  torchrun --nproc-per-node 4 train.py data=cityscapes data.root=DIR bn=inplace_sync""",
    "check": """\
Read every image and mask, and list each problem with its fix.
It writes check.html, check.json and a sheet of augmented samples, to runs/check by default. The
exit status is 2 if there are errors. For data=custom it also writes pairs.csv and classes.csv, to
edit and pass back, and unused.csv. It works out the keys from data.pairs on, and prints them.

examples:
  leanseg check data=custom data.root=my_export
  leanseg check data=custom data.root=my_export data.pairs=runs/check/pairs.csv""",
    "fit": """\
Find the largest batch and crop that fit in memory, and print a command to paste.
It estimates from shapes, and then proves the answer with real steps where it can.
It finds the largest crop at data.batch, and the largest batch at data.crop. It also takes
the keys of `leanseg train` that describe the run.

examples:
  leanseg fit backbone=resnet101 data.crop=768               on this machine
  leanseg fit memory.budget=11GiB train.device=cuda          on a card, here or not""",
    "compare": """\
Train several arms over several seeds, each in its own process, and write a report.
Run it again with the same `out` to pick up where it stopped, or to add seeds and arms.
The keys of `leanseg train` apply to every arm.

examples:
  leanseg compare data=camvid data.root=CamVid out=runs/norms     standard against in-place
  leanseg compare experiment=paper/camvid_small data.root=CamVid out=runs/paper
  leanseg compare compare.arms.adamw=optim=adamw compare.arms.sgd='optim=sgd optim.lr=0.01'""",
    "evaluate": """\
Score a trained model: IoU by class, a confusion matrix, and the worst images.
evaluation.html shows them all, in evaluation/ beside the weights by default.

examples:
  leanseg evaluate weights=runs/my_run                        on the run's own validation split
  leanseg evaluate weights=runs/my_run evaluate.split=test    on its test split
  leanseg evaluate weights=runs/folds                         every image, by its own fold's model
  leanseg evaluate weights=model.safetensors data=custom data.root=my_export evaluate.flip=true""",
    "predict": """\
Write a palette mask and an overlay for each image, to predictions/ by default.
A bad file does not stop the others, but makes the exit status 2.

example:
  leanseg predict weights=runs/my_run/model.safetensors input=photos/ out=masks/""",
    "export": """\
Write one ONNX file, checked against onnxruntime, and a plain BatchNorm state dict.
`out` is a folder or the .onnx file's name; by default they go beside the weights.
ONNX needs: pip install onnx onnxruntime onnxscript

example:
  leanseg export weights=runs/my_run/model.safetensors""",
    "sample": """\
Write a small generated data set, to try the other commands on.
export/ has images, masks and a class table, and photos/ has images to predict.
`out` is a new or empty folder, or an earlier sample's; sample/ by default.

example:
  leanseg sample
  leanseg train data=custom data.root=sample/export""",
}

# The keys that each command's help lists. Their descriptions are the schema's docstrings.
KEYS = {
    "train": """model model.arch model.network model.output_stride model.pretrained
        backbone backbone.frozen bn bn.frozen
        data data.root data.crop data.batch data.image_scale
        optim optim.lr optim.schedule loss.dice loss.focal loss.ohem memory.recompute memory.budget
        train.steps train.epochs train.precision train.ema train.monitor train.patience
        train.time train.recalibrate baseline init out seed resume""",
    "check": """data data.root data.skip_bad out
        data.pairs data.layout data.images data.masks data.mask_suffix data.classes data.ignore
        data.mask_values data.train data.val data.label_field data.no_data data.bands""",
    "fit": "memory.budget data.batch data.crop fit.prove fit.reserve",
    "compare": "compare.mode compare.arms compare.seeds compare.ranks out",
    "evaluate": """weights data data.root out evaluate.split evaluate.worst evaluate.match
        evaluate.scales evaluate.flip evaluate.longer_side evaluate.tile evaluate.overlap
        train.device train.precision""",
    "predict": """weights input out predict.format predict.probabilities predict.threshold
        predict.overlays predict.ids predict.overwrite
        predict.scales predict.flip predict.longer_side predict.tile predict.overlap
        train.device train.precision""",
    "export": "weights out export.onnx",
    "sample": "out",
}
CHOICES = {
    "model": [*choices.HEADS, choices.SMP, choices.CUSTOM, "auto"],
    "backbone": [*choices.BACKBONES, choices.TIMM],
    "bn": [*choices.NORMS],
    "data": [*choices.DATA_SETS],
    "data.layout": [*choices.FORMATS],
    "optim": [*choices.OPTIMISERS],
    "optim.schedule": [*choices.SCHEDULES],
}


def overview() -> str:
    lines = (f"  {name:<10} {text.splitlines()[0]}" for name, text in COMMANDS.items())
    return OVERVIEW.format(commands="\n".join(lines))


def command_help(command: str) -> str:
    usage = f"usage: leanseg {command} [key=value ...] [options]"
    keys = "\n".join(map(_help_entry, KEYS[command].split()))
    return f"{usage}\n\n{COMMANDS[command]}\n\nkeys (docs/keys.md has all):\n{keys}\n\n{OPTIONS}"


def _help_entry(key: str) -> str:
    prefix = key.partition(".")[0]
    section = CustomDataConfig if prefix == "data" else Config.__annotations__[prefix]
    if not is_dataclass(section):
        prefix, section = "", Config
    found = (descriptions(prefix, base) for base in section.__mro__)
    text = next(known[key] for known in found if key in known).replace("`", "")
    return textwrap.fill(text, 100, initial_indent=f"  {key:<22} ", subsequent_indent=" " * 25)


@functools.cache
def descriptions(prefix: str, section: type) -> dict[str, str]:
    """Reads the docstring below each field that a class of the schema declares, by its key.

    Python keeps no docstrings of fields, so they come from the source.
    """
    found = {}
    for statements in pairwise(vars(ast.parse(inspect.getsource(section)).body[0])["body"]):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                key = f"{prefix}.{name}".removeprefix(".").removesuffix(".name")
                names = ", ".join(f"`{choice}`" for choice in CHOICES.get(key, ()))
                found[key] = " ".join(text.split()) + (names and f" Choices: {names}.")
    return found
