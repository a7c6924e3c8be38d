"""The help texts. They live apart from the commands, so that `--help` imports nothing heavy."""

import textwrap
from collections.abc import Iterable

from leanseg.choices import BACKBONES, DATA_SETS, FORMATS, HEADS, NORMS, OPTIMISERS, SCHEDULES

OVERVIEW = """\
usage: leanseg COMMAND [key=value ...]

DeepLab training in a fraction of the memory, with in-place activated batch norm.

commands:
  train      train a model, and report it against standard batch norm
  check      read a whole data set, and list its problems
  fit        find the largest batch and crop that fit in memory
  compare    train several arms over several seeds, and write a report
  evaluate   score a trained model on a validation set
  predict    write masks and overlays for a file or a folder
  export     write an ONNX file and a plain BatchNorm state dict
  sample     write a small generated data set, to try the other commands on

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


def _listed(names: Iterable[str]) -> str:
    """For the second column."""
    return ("\n" + " " * 23).join(textwrap.wrap(", ".join(names), 77))


def _view_keys(section: str) -> str:
    rows = {
        f"{section}.scales": "such as [0.75,1,1.25]; the probabilities are averaged",
        f"{section}.flip": "true adds the mirror image at each scale",
        f"{section}.longer_side": "resize to this first; as in training by default; 0 for none",
        f"{section}.tile": "a tile's side; by default 1024, for images over 4 megapixels",
        f"{section}.overlap": "the share of a tile that its neighbour covers too (0.2)",
        "train.device": "auto, cpu, cuda; train.precision=bf16 or fp16 lowers the precision",
    }
    return "\n".join(f"  {key:<20} {meaning}" for key, meaning in rows.items())


COMMANDS = {
    "train": f"""\
Train a model, and report its memory, time and mIoU against standard batch norm.
The run's report.html has those, its curves, and its best and worst predictions.

examples:
  leanseg train                                        the demo: no download
  leanseg train data=custom data.root=my_export        fine-tune on your own data
  leanseg train experiment=camvid_cpu data.root=CamVid
  leanseg train resume=runs/my_run                     continue exactly where it stopped
  leanseg train --config-path runs/my_run out=runs/2   repeat it
  torchrun --nproc-per-node 4 train.py data=cityscapes data.root=DIR bn=inplace_sync

keys:
  model                {_listed(HEADS)}
  model=smp            with model.arch=Unet, FPN, UPerNet, ...: a decoder of smp
  model=custom         with +model.network._target_=package.Class: your own module
  backbone             {_listed(BACKBONES)}; backbone.frozen=true
  backbone=timm        with backbone.name=NAME: any timm network that gives feature maps
  model.output_stride  8 or 16
  model.pretrained     true, false, a timm name or a file
  bn                   {_listed(NORMS)}; bn.frozen=true
  data                 {_listed(DATA_SETS)}
  data.root            the data set's folder
  data.crop            a side, [height,width] or auto
  data.batch           images for each process, or auto
  data.image_scale     the network sees every image scaled by this, in prediction too; or auto
  optim                {_listed(OPTIMISERS)}; optim.lr is the backbone's rate
  optim.schedule       {_listed(SCHEDULES)}
  train.steps          a number, or auto: from train.epochs or the size of the data
  train.precision      auto, fp32, tf32, bf16, fp16
  train.ema            the decay of an average of the weights, such as 0.999; 0 is none
  train.monitor        what chooses the best weights: miou, dice or a class's name
  train.patience       validations without a gain before the run stops; 0 never stops early
  train.recalibrate    batches that measure the norms' statistics before each validation, or auto
  loss.dice            the weight of a Dice term beside the cross-entropy, or auto
  loss.focal           the exponent of the focal loss; 0 is plain cross-entropy
  loss.ohem            only pixels whose label has a probability below this count; 0 counts all
  memory.recompute     auto (the least that fits memory.budget), none, light or max
  baseline             train (the standard-BN twin), memory (its step only), none, or a run's folder
  init                 weights to fine-tune: a leanseg model, or torchvision's DeepLabV3
  out, seed, resume    the run's folder; the seed; a run's folder to continue""",
    "check": f"""\
Read every image and mask. Lists each problem with its fix, and writes check.html, check.json
and a contact sheet of augmented samples. The exit status is 2 if there are errors. For
data=custom it also writes pairs.csv and classes.csv, to edit and pass back, and unused.csv.

examples:
  leanseg check data=custom data.root=my_export
  leanseg check data=custom data.root=my_export data.pairs=runs/check/pairs.csv

keys:
  data, data.root      the kind of data set, and its folder
  data.skip_bad        true leaves out the pairs that are rejected
  out                  the folder for the report; runs/check by default

data=custom works these out, says what it found, and takes an override for each:
  data.pairs           a table with the columns image and mask, and maybe split, class and group
  data.layout          {_listed(FORMATS)}
  data.images          the images' folder, or a pattern
  data.masks           the same for masks or annotation files; data.mask_suffix ends their names
  data.classes         a table's file, or a list such as [background,road]
  data.ignore          class names, mask values or colours to leave out
  data.mask_values     indices, colours or binary
  data.train, data.val a split's name, a folder or a list's file
  data.label_field     the property that holds the class, in GeoJSON and other vector labels
  data.no_data         the value of pixels without data, if the files do not declare it
  data.bands           the bands to read, such as [4,3,2]; data.longer_side scales each pair
  and others, in docs/keys.md""",
    "fit": """\
Find the largest batch and crop that fit in memory, and print a command to paste.
It estimates from shapes, and then proves the answer with real steps where it can.

examples:
  leanseg fit backbone=resnet101 data.crop=768               on this machine
  leanseg fit memory.budget=11GiB train.device=cuda          on a card, here or not

keys:
  memory.budget        a size such as 11GiB; the device's free memory by default
  data.batch           the batch at which to find the largest crop
  data.crop            the crop at which to find the largest batch
  fit.prove            true or false; by default real steps run on a GPU, and on a CPU if small
  fit.reserve          how much of the budget to leave for what is not a tensor
  and the keys of `leanseg train` that describe the run""",
    "compare": """\
Train several arms over several seeds, each in its own process, and write a report.
Run it again with the same `out` to pick up where it stopped.

examples:
  leanseg compare data=camvid data.root=CamVid out=runs/norms     standard against in-place
  leanseg compare experiment=paper/camvid_small data.root=CamVid out=runs/paper
  leanseg compare compare.arms.adamw=optim=adamw compare.arms.sgd='optim=sgd optim.lr=0.01'

keys:
  compare.mode         same_settings, or same_memory: also spend each arm's saving on a larger
                       batch and on a larger crop
  compare.arms.NAME    an arm's own settings; the others are held against the first
  compare.seeds        [0,1,2] by default; seeds and arms can be added later
  compare.ranks        processes of each run, one a GPU
  out                  the folder for the runs and the report
  and the keys of `leanseg train`, which apply to every arm""",
    "evaluate": f"""\
Score a trained model: IoU by class, a confusion matrix, and the worst images.
evaluation.html shows them all.

examples:
  leanseg evaluate weights=runs/my_run                        on the run's own validation split
  leanseg evaluate weights=runs/my_run evaluate.split=test    on its test split
  leanseg evaluate weights=model.safetensors data=custom data.root=my_export evaluate.flip=true

keys:
  weights              a model.safetensors, its run's folder, or the paper's Vistas file
  data, data.root      the kind of data set, and its folder
  out                  the folder for the report; evaluation/ beside the weights by default
  evaluate.split       val, test, train, or all: for a folder that is held out as a whole
  evaluate.worst       how many of the worst images to draw (8)
  evaluate.match       names or ids: how the data's classes are paired with the model's
{_view_keys("evaluate")}""",
    "predict": f"""\
Write a palette mask and an overlay for each image. A bad file does not stop the others,
but makes the exit status 2.

example:
  leanseg predict weights=runs/my_run/model.safetensors input=photos/ out=masks/

keys:
  weights              a model.safetensors, its run's folder, or the paper's Vistas file
  input                an image, or a folder of them, with its subfolders
  out                  the folder for the masks; predictions/ by default
  predict.format       png, or geotiff: with the image's coordinates, for maps of any size
  predict.probabilities  true also writes each class's
  predict.threshold    with two classes, the probability above which a pixel is of the second
  predict.overlays     false writes the masks alone
  predict.ids          cityscapes writes the label ids that its evaluation server reads
  predict.overwrite    true also replaces edited masks, other images' masks and other files
{_view_keys("predict")}""",
    "export": """\
Write one ONNX file, checked against onnxruntime, and a plain BatchNorm state dict.
ONNX needs: pip install onnx onnxruntime onnxscript

example:
  leanseg export weights=runs/my_run/model.safetensors

keys:
  weights              a model.safetensors, its run's folder, or the paper's Vistas file
  out                  a folder, or the .onnx file's name; beside the weights by default
  export.onnx          false writes the state dict alone""",
    "sample": """\
Write the demo's generated scenes as files: export/ with images, masks and a class table,
and photos/ with images to predict. It downloads nothing.

example:
  leanseg sample
  leanseg train data=custom data.root=sample/export

keys:
  out                  a new or empty folder, or an earlier sample's; sample/ by default""",
}


def command_help(command: str) -> str:
    usage = f"usage: leanseg {command} [key=value ...] [options]"
    return f"{usage}\n\n{COMMANDS[command]}\n\n{OPTIONS}"
