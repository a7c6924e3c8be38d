"""What a user would bring to `leanseg.train`."""

import multiprocessing
import os
import random
import signal
import sys
import warnings

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import nn

CLASSES = ["red", "green", "blue"]
SMALL = [
    *("data.crop=32", "data.batch=2", "data.workers=0", "optim=sgd", "train.steps=6"),
    *("train.precision=fp32", "train.device=cpu"),
]


def pairs(count, seed=0, size=(5, 6)):
    """Three classes in blocks, told by the brightest band, under a strip that is ignored."""
    rng = np.random.default_rng(seed)
    images = [
        rng.integers(0, 256, (*size, 3), np.uint8).repeat(8, 0).repeat(8, 1) for _ in range(count)
    ]
    masks = [image.argmax(2) for image in images]
    for mask in masks:
        mask[:3] = 255
    return list(zip(images, masks, strict=True))


class Net(nn.Module):
    def __init__(self, bands=3, width=8):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(bands, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, images):
        return self.head(self.body(images))


def seeded_net(seed=0, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Net(**options)


def cross_entropy(logits, masks):
    return F.cross_entropy(logits, masks, ignore_index=255)


def everything(**changes):
    objects = {"network": seeded_net(), "train_set": pairs(6), "val_set": pairs(3, 1)}
    return objects | {"classes": CLASSES} | changes


def small(out, *more):
    return [*SMALL, "baseline=none", f"out={out}", *more]


def global_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),
        "random": random.getstate(),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "process": (os.getcwd(), dict(os.environ), list(sys.path), sys.stdout, sys.stdout.errors),
        "threads": (torch.get_num_threads(), cv2.getNumThreads()),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "warnings": list(warnings.filters),
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "children": (multiprocessing.active_children(), multiprocessing.get_start_method(True)),
    }
