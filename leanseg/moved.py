"""Keeps the import paths of earlier releases working, for programs and for pickled models.

Nothing that the table names is imported until an old path or an old name is asked for.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# "old module": "where it is now, then the modules that took some of its names". And
# "old module:Name": "its name now", in any of those modules. All are below `leanseg.`.
MOVED = {
    "cli": "cli errors",
    "commands.assemble": "assembly.step",
    "commands.auto": "planning.auto",
    "commands.baseline": "comparison.baseline",
    "commands.check": "commands.check assembly.checked_data",
    "commands.compare_arms": "comparison.arms",
    "commands.datasets": "assembly.data",
    "commands.fit_table": "planning.fit_table",
    "commands.planner": "planning.planner",
    "commands.plans": "planning.planner",
    "commands.plans:Arm": "MemoryOptions",
    "commands.plans:Plan": "FitPlan",
    "commands.processes": "assembly.processes",
    "commands.proof": "planning.auto",
    "commands.resuming": "assembly.trainer",
    "commands.settle": "planning.resolve",
    "commands.too_large": "planning.out_of_memory",
    "commands.trained": "assembly.predictor",
    "commands.trainer": "assembly.trainer",
    "commands.twin": "comparison.twin",
    "config.compare": "config.commands",
    "config.custom": "config.data",
    "config.evaluate": "config.commands",
    "config.export": "config.commands",
    "config.fit": "config.commands",
    "config.predict": "config.commands",
    "config.views": "config.commands",
    "data.augment": "data.sampling.augment",
    "data.augment:Step": "TransformSpec",
    "data.cache_files": "data.io.cache_files",
    "data.class_index": "data.sampling.class_index",
    "data.crops": "data.sampling.crops",
    "data.custom.cells": "data.custom.classes.cells",
    "data.custom.census": "data.custom.masks.census",
    "data.custom.class_masks": "data.custom.masks.class_masks",
    "data.custom.classes": "data.custom.classes.numbering",
    "data.custom.coco": "data.custom.formats.coco",
    "data.custom.coco_document": "data.custom.formats.coco_document",
    "data.custom.coco_images": "data.custom.formats.coco_images",
    "data.custom.colours": "data.custom.masks.colours",
    "data.custom.entry": "data.custom.classes.entry",
    "data.custom.instance_labels": "data.custom.formats.instance_labels",
    "data.custom.labelme": "data.custom.formats.labelme",
    "data.custom.legend": "data.custom.masks.legend",
    "data.custom.lists": "data.custom.files.lists",
    "data.custom.mask_files": "data.custom.formats.mask_files",
    "data.custom.meaning": "data.custom.masks.meaning",
    "data.custom.meaning:work_out": "map_values_to_classes",
    "data.custom.names": "data.custom.files.names",
    "data.custom.pairing": "data.custom.files.pairing",
    "data.custom.rivals": "data.custom.files.competing_masks",
    "data.custom.shapes": "data.custom.formats.shapes",
    "data.custom.splits": "data.custom.files.splits",
    "data.custom.table": "data.custom.classes.table",
    "data.custom.table_rows": "data.custom.classes.table_rows",
    "data.custom.tree": "data.custom.files.tree",
    "data.custom.values": "data.custom.masks.values",
    "data.custom.yolo": "data.custom.formats.yolo",
    "data.decoded": "data.sampling.decoded",
    "data.images": "data.io.images",
    "data.masks": "data.io.masks",
    "data.text": "data.io.text",
    "data.window": "data.sampling.window",
    "engine.budget": "engine.memory.budget",
    "engine.checkpoints": "engine.records.checkpoints",
    "engine.compare_figures": "comparison.figures",
    "engine.compare_report": "comparison.report",
    "engine.compare_results": "comparison.results",
    "engine.estimate": "engine.estimate.estimator",
    "engine.evaluation": "engine.inference.evaluation",
    "engine.evaluation_report": "engine.inference.evaluation_report",
    "engine.feed": "engine.training.feed",
    "engine.files": "files",
    "engine.history": "engine.records.summary",
    "engine.log": "engine.records.log",
    "engine.loop": "engine.training.loop",
    "engine.memory": "engine.memory.measure",
    "engine.meters": "engine.memory.meters",
    "engine.metrics": "engine.inference.metrics",
    "engine.normalise": "engine.inference.normalise",
    "engine.objective": "engine.training.objective",
    "engine.onnx_export": "engine.inference.onnx_export",
    "engine.optimiser": "engine.training.optimiser",
    "engine.optimiser:Schedule": "LrSchedule",
    "engine.predictions": "engine.inference.predictions",
    "engine.predictor": "engine.inference.predictor",
    "engine.progress": "engine.training.progress",
    "engine.readings": "engine.training.timing",
    "engine.readings:Pending": "LaunchedStep",
    "engine.run_folder": "engine.records.run_folder",
    "engine.search": "engine.estimate.search",
    "engine.shapes": "engine.estimate.shapes",
    "engine.signals": "engine.training.signals",
    "engine.sizes": "sizes",
    "engine.step": "engine.training.step",
    "engine.storages": "engine.memory.storages",
    "engine.summary": "engine.records.summary",
    "engine.tables": "engine.records.tables",
    "engine.tiles": "engine.inference.tiles",
    "engine.trial": "engine.estimate.estimator",
    "engine.validate": "engine.training.validate",
    "engine.weights": "engine.records.weights",
    "engine.world": "engine.training.world",
    "models.backbone": "models.backbones.base",
    "models.backbone:Step": "BackboneStep",
    "models.files": "models.weights.files",
    "models.foreign": "models.weights.foreign",
    "models.heads": (
        "models.heads.deeplab models.heads.base models.heads.aspp models.heads.mapillary "
        "models.heads.auxiliary"
    ),
    "models.plan": "models.recompute.plan",
    "models.plan:Footprint": "TensorSizes",
    "models.plan:Schedule": "HoldSchedule",
    "models.preactivation": "models.backbones.preactivation",
    "models.resnet": "models.backbones.resnet",
    "models.runner": "models.recompute.runner",
    "ops.activation": "ops.abn.activation",
    "ops.atrous": "ops.recompute.atrous",
    "ops.backends": "ops.abn.backends",
    "ops.backends.cpu_backend": "ops.abn.backends.cpu_backend",
    "ops.backends.fallback": "ops.runtime.fallback",
    "ops.backends.interface": "ops.abn.backends.interface",
    "ops.backends.loss_choice": "ops.loss.backends",
    "ops.backends.loss_cpu": "ops.loss.backends.cpu_backend",
    "ops.backends.loss_interface": "ops.loss.backends.interface",
    "ops.backends.loss_self_check": "ops.loss.backends.self_check",
    "ops.backends.loss_torch": "ops.loss.backends.torch_backend",
    "ops.backends.loss_triton": "ops.loss.backends.triton_backend",
    "ops.backends.native": "ops.runtime.native",
    "ops.backends.self_check": "ops.abn.backends.self_check",
    "ops.backends.shapes_backend": "ops.abn.backends.shapes_backend",
    "ops.backends.torch_backend": "ops.abn.backends.torch_backend",
    "ops.backends.triton_backend": "ops.abn.backends.triton_backend",
    "ops.backends.triton_capacity": "ops.abn.backends.triton_capacity",
    "ops.backends.triton_launch": "ops.runtime.triton_launch",
    "ops.backends.triton_plan": "ops.abn.backends.triton_plan",
    "ops.backends.triton_plan:Plan": "LaunchPlan",
    "ops.compiled": "ops.abn.compiled",
    "ops.conversion.graph": "ops.conversion.graph",
    "ops.conversion.graph:Step": "Operation",
    "ops.conversion.planner": "ops.conversion.planner",
    "ops.conversion.planner:Plan": "FusionPlan",
    "ops.dropout": "ops.recompute.dropout",
    "ops.exchange": "ops.abn.exchange",
    "ops.function": "ops.abn.function",
    "ops.kernels.abn_triton_backward": "ops.kernels.abn.backward",
    "ops.kernels.abn_triton_channels": "ops.kernels.abn.channels",
    "ops.kernels.abn_triton_forward": "ops.kernels.abn.forward",
    "ops.kernels.abn_triton_math": "ops.kernels.abn.arithmetic",
    "ops.kernels.abn_triton_tiles": "ops.kernels.abn.tiles",
    "ops.kernels.loss_triton": "ops.kernels.loss.cells",
    "ops.layout": "ops.abn.layout",
    "ops.loss": "ops.loss.functions",
    "ops.ownership": "ops.runtime.ownership",
    "ops.passes": "ops.abn.passes",
    "ops.pooling": "ops.recompute.pooling",
    "ops.standard": "ops.abn.standard",
    "ops.tape": "ops.recompute.tape",
}
_PREFIX = "leanseg."
_PARENTS = {path.rpartition(".")[0] for path in MOVED}


def _old_attribute(path: str, name: str) -> Any:
    if f"{path}.{name}" in MOVED:
        return importlib.import_module(f"{_PREFIX}{path}.{name}")
    homes = (importlib.import_module(_PREFIX + home) for home in MOVED.get(path, "").split())
    if name == "__all__" and path in MOVED:  # for `import *`
        renamed = [key.partition(":")[2] for key in MOVED if key.startswith(f"{path}:")]
        return [*renamed, *(key for home in homes for key in vars(home) if key[0] != "_")]
    new_name = MOVED.get(f"{path}:{name}", name)
    for home in () if name.startswith("__") else homes:
        if new_name in vars(home):
            return vars(home)[new_name]
    raise AttributeError(f"module {_PREFIX + path!r} has no attribute {name!r}")


class _OldPaths:
    """Finds and loads the modules of the table, and the packages that they were in."""

    def find_spec(self, name: str, folders: Sequence[str] | None, _: object = None) -> Any:
        path = name.removeprefix(_PREFIX)
        if path == name or not (path in MOVED or path in _PARENTS):
            return None
        spec = PathFinder.find_spec(name, folders)
        if spec is None or spec.origin is None:  # an old folder may linger, with only __pycache__
            return ModuleSpec(name, self, is_package=path in _PARENTS)  # type: ignore[arg-type]
        spec.loader_state, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        spec, path = module.__spec__, module.__name__.removeprefix(_PREFIX)
        assert spec is not None
        if spec.loader_state:  # it is still where it was
            module.__loader__ = spec.loader = spec.loader_state
            spec.loader_state.exec_module(module)
        elif path not in _PARENTS:  # the very same object, so that patching one patches both
            module = importlib.import_module(_PREFIX + MOVED[path].split()[0])
            sys.modules[spec.name] = module
        other = vars(module).get("__getattr__")  # of another old path that was merged into it

        def attribute(name: str) -> Any:
            try:
                return _old_attribute(path, name)
            except AttributeError:
                if other is None:
                    raise
            return other(name)

        vars(module)["__getattr__"] = attribute


sys.meta_path.insert(0, _OldPaths())
