"""Keeps the import paths of earlier releases working, for programs and for pickled models.

Nothing that the table names is imported until an old path or an old name is asked for.

An old path gives what the module defined, and not always what it only imported. Where a module
became a package, a program has to patch the module that now holds the name.
"""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _into(new_package: str, old_package: str, modules: str) -> dict[str, str]:
    return {f"{old_package}.{name}": f"{new_package}.{name}" for name in modules.split()}


# "old module": "where it is now, then the modules that took some of its names". And
# "old module:Name": "its name now", in any of those modules. All are below `leanseg.`.
MOVED = {
    **_into("assembly", "commands", "processes trainer"),
    **_into("comparison", "commands", "baseline twin"),
    **_into("planning", "commands", "auto fit_table planner"),
    **_into("data.io", "data", "cache_files images masks text"),
    **_into("data.sampling", "data", "augment class_index crops decoded window"),
    **_into("data.custom.classes", "data.custom", "cells entry table table_rows"),
    **_into("data.custom.files", "data.custom", "lists names pairing splits tree"),
    **_into("data.custom.formats", "data.custom", "coco coco_document"),
    **_into("data.custom.formats", "data.custom", "labelme mask_files shapes yolo"),
    **_into("data.custom.masks", "data.custom", "census class_masks colours legend meaning values"),
    **_into("engine.estimate", "engine", "search shapes"),
    **_into("engine.inference", "engine", "evaluation evaluation_report metrics normalise"),
    **_into("engine.inference", "engine", "onnx_export predictions predictor tiles"),
    **_into("engine.memory", "engine", "meters storages"),
    **_into("engine.records", "engine", "checkpoints log run_folder summary weights"),
    **_into("engine.training", "engine", "feed loop objective optimiser progress signals step"),
    **_into("engine.training", "engine", "validate world"),
    **_into("models.weights", "models", "files foreign"),
    **_into("ops.abn", "ops", "activation backends compiled exchange function layout passes"),
    **_into("ops.abn", "ops", "standard"),
    **_into("ops.recompute", "ops", "atrous dropout pooling tape"),
    **_into("ops.abn.backends", "ops.backends", "cpu_backend interface self_check shapes_backend"),
    **_into("ops.abn.backends", "ops.backends", "torch_backend triton_backend triton_capacity"),
    **_into("ops.abn.backends", "ops.backends", "triton_plan"),
    **_into("ops.runtime", "ops.backends", "fallback native triton_launch"),
    **_into("ops.conversion", "ops.conversion", "graph planner"),
    "cli": "cli errors",
    "commands.assemble": "assembly.step",
    "commands.check": "commands.check assembly.data",
    "commands.compare_arms": "comparison.arms",
    "commands.datasets": "assembly.data assembly.loading",
    "commands.plans": "planning.planner",
    "commands.plans:Arm": "MemoryOptions",
    "commands.plans:Plan": "FitPlan",
    "commands.proof": "planning.auto",
    "commands.resuming": "assembly.trainer",
    "commands.settle": "planning.resolve",
    "commands.too_large": "planning.out_of_memory",
    "commands.trained": "assembly.predictor",
    "config.compare": "config.commands",
    "config.custom": "config.data",
    "config.evaluate": "config.commands",
    "config.export": "config.commands",
    "config.fit": "config.commands",
    "config.predict": "config.commands",
    "config.views": "config.commands",
    "data.augment:Step": "TransformSpec",
    "data.custom.classes": "data.custom.classes.numbering data.custom.classes.finding",
    "data.custom.export": "data.custom.export data.custom.layout",
    "data.custom.meaning:work_out": "map_values_to_classes",
    "data.custom.rivals": "data.custom.files.competing_masks",
    "engine.budget": "engine.memory.budget errors",
    "engine.compare_figures": "comparison.figures",
    "engine.compare_report": "comparison.report",
    "engine.compare_results": "comparison.results",
    "engine.estimate": "engine.estimate.estimator",
    "engine.files": "files",
    "engine.history": "engine.records.summary",
    "engine.memory": "engine.memory.measure",
    "engine.optimiser:Schedule": "LrSchedule",
    "engine.predictions:is_prediction": "is_predicted",
    "engine.readings": "engine.training.timing engine.training.loop",
    "engine.readings:Pending": "LaunchedStep",
    "engine.sizes": "sizes",
    "engine.tables": "data.io.tables",
    "engine.trial": "engine.estimate.estimator",
    "models.backbone": "models.backbones.base",
    "models.build": "models.build choices",
    "models.heads": (
        "models.heads.deeplab models.heads.base models.heads.aspp models.heads.mapillary "
        "models.heads.auxiliary"
    ),
    "models.preactivation": "models.backbones.preactivation choices",
    "models.resnet": "models.backbones.resnet choices",
    "ops.backends.loss_choice": "ops.loss.backends",
    "ops.backends.loss_cpu": "ops.loss.backends.cpu_backend",
    "ops.backends.loss_interface": "ops.loss.backends.interface",
    "ops.backends.loss_self_check": "ops.loss.backends.self_check",
    "ops.backends.loss_torch": "ops.loss.backends.torch_backend",
    "ops.backends.loss_triton": "ops.loss.backends.triton_backend",
    "ops.backends.triton_plan:Plan": "LaunchPlan",
    "ops.conversion.graph:Step": "Operation",
    "ops.conversion.planner:Plan": "FusionPlan",
    "ops.kernels.abn_triton_backward": "ops.kernels.abn.backward",
    "ops.kernels.abn_triton_channels": "ops.kernels.abn.channels",
    "ops.kernels.abn_triton_forward": "ops.kernels.abn.forward",
    "ops.kernels.abn_triton_math": "ops.kernels.abn.arithmetic",
    "ops.kernels.abn_triton_tiles": "ops.kernels.abn.tiles",
    "ops.kernels.loss_triton": "ops.kernels.loss.cells",
    "ops.loss": "ops.loss.functions",
    "ops.ownership": "ops.runtime.ownership",
}
_PREFIX = "leanseg."
_PARENTS = {path.rpartition(".")[0] for path in MOVED}


def _homes(path: str) -> Iterator[ModuleType]:
    return (importlib.import_module(_PREFIX + home) for home in MOVED.get(path, "").split())


def _old_names(path: str) -> list[str]:
    renamed = [key.partition(":")[2] for key in MOVED if key.startswith(f"{path}:")]
    return [*renamed, *(name for home in _homes(path) for name in vars(home) if name[0] != "_")]


def _old_attribute(paths: list[str], name: str) -> Any:
    """`paths` are the old ones of one module: several, if they were merged into it."""
    if name == "__all__" and paths[0] in MOVED:  # for `import *`
        return [old for path in paths for old in _old_names(path)]
    for path in () if name.startswith("__") else paths:
        if f"{path}.{name}" in MOVED:
            return importlib.import_module(f"{_PREFIX}{path}.{name}")
        new_name = MOVED.get(f"{path}:{name}", name)
        for home in _homes(path):
            if new_name in vars(home):
                return vars(home)[new_name]
    raise AttributeError(f"module {_PREFIX + paths[0]!r} has no attribute {name!r}")


def _give_old_names(module: ModuleType, path: str) -> None:
    own = vars(module)
    paths = own["_old_paths"] = [*own.get("_old_paths", ()), path]
    own["__getattr__"] = partial(_old_attribute, paths)
    own["__dir__"] = lambda: list({*own, *(old for path in paths for old in _old_names(path))})


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        path, spec = self.name.removeprefix(_PREFIX), module.__spec__
        if spec and spec.loader_state != "moved":
            super().exec_module(module)
        elif path not in _PARENTS:  # the very same object, so that patching one patches both
            _give_old_names(module, path)  # for a thread that waits for this import
            module = sys.modules[self.name] = next(_homes(path))
        _give_old_names(module, path)


class _Finder:
    """Finds the modules of the table, and the packages that they were in."""

    def find_spec(self, name: str, folders: Sequence[str] | None, _: object = None) -> Any:
        path = name.removeprefix(_PREFIX)
        if path == name or not (path in MOVED or path in _PARENTS):
            return None
        spec = PathFinder.find_spec(name, folders)
        if not (spec and spec.origin):  # an old folder may linger, with only __pycache__
            new = importlib.util.find_spec(_PREFIX + MOVED[path].split()[0])
            assert new is not None
            spec = ModuleSpec(name, None, origin=new.origin, is_package=path in _PARENTS)
            spec.loader_state = "moved"
        spec.loader = _Loader(name, str(spec.origin))
        return spec


sys.meta_path.insert(0, _Finder())
