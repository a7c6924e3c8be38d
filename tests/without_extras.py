"""A newcomer's first steps, for a new process that must not find the modules in its arguments."""

import io
import runpy
import sys
from contextlib import redirect_stderr

TINY = ["train.steps=2", "data.crop=32", "data.batch=2", "data.workers=0", "baseline=none"]
SMALL = ["backbone=resnet18", "model.pretrained=false", "model.head_channels=8"]
IMAGE = "my_export/val/images/val0.png"
ADVICE = {
    "export weights=mine": "pip install onnx onnxruntime onnxscript",
    "train model=smp": "pip install segmentation-models-pytorch",
    "train -m seed=0,1 hydra/launcher=joblib": "pip install hydra-joblib-launcher",
    "train -m seed=0,1 hydra/launcher=submitit_local": "pip install hydra-submitit-launcher",
    "train -m seed=0,1 hydra/launcher=submitit_slurm": "pip install hydra-submitit-launcher",
    "train -m seed=0,1 hydra/sweeper=optuna": "pip install hydra-optuna-sweeper",
}


def command(*words):
    """The status and the errors of `python -m leanseg`."""
    sys.argv[1:] = words
    try:
        with redirect_stderr(io.StringIO()) as errors:
            runpy.run_module("leanseg", run_name="__main__")
    except SystemExit as end:
        return end.code, errors.getvalue()


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    import leanseg

    print(leanseg.__file__)
    status, errors = command("train", *TINY, "out=demo")
    assert status == 0, errors
    run = leanseg.train(["data=custom", "data.root=my_export", "out=mine", *TINY, *SMALL])
    assert leanseg.load(run.folder).predict(IMAGE).shape == (40, 48)
    status, errors = command("predict", "weights=mine", f"input={IMAGE}", "predict.format=geotiff")
    assert status == 0, errors
    for words, advice in ADVICE.items():
        status, errors = command(*words.split())
        assert status == 2 and advice in errors, (words, errors)
