"""Spares the tests Hydra's repeated work, which is half the time of a tiny run.

A command line without configs of the user's is composed once for each choice of groups.
"""

import copy
import importlib
import os
import sys

import hydra
from hydra.core.global_hydra import GlobalHydra

OURS = {"pkg://hydra.conf", "pkg://leanseg.configs", "structured://"}


def install():
    compose, trees = hydra.compose, {}

    def compose_once(name=None, overrides=(), return_hydra_config=False):
        places = GlobalHydra.instance().config_loader().get_search_path().get_path()
        is_ours = "pkg://leanseg.configs" in (paths := {place.path for place in places})
        is_plain = name == "config" and not any("hydra" in word for word in overrides)
        if not (is_ours and is_plain and all(p in OURS or "hydra_plugins" in p for p in paths)):
            return compose(name, list(overrides), return_hydra_config)
        if (key := (return_hydra_config, *overrides)) not in trees:
            trees[key] = compose(name, list(overrides), return_hydra_config)
        tree = copy.deepcopy(trees[key])
        if return_hydra_config:
            tree.hydra.runtime.cwd = os.getcwd()
        return tree

    hydra.compose = compose_once
    # It reads the source of pytest's whole stack to find its caller, which leanseg does not use.
    start = importlib.import_module("hydra.initialize")
    find = start.detect_calling_file_or_module_from_stack_frame

    def find_caller(depth):
        frame = sys._getframe(depth)
        is_ours = frame.f_globals["__name__"].startswith("leanseg.")
        return (frame.f_code.co_filename, None) if is_ours else find(depth + 1)

    start.detect_calling_file_or_module_from_stack_frame = find_caller
