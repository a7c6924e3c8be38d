"""The notebook and the manual's Python, run as a reader would."""

import os
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import leanseg
from tests.api.objects import SMALL
from tests.commands.training import ROOT, losses, write_export

TINY = [*SMALL, "baseline=none"]
DEEPLAB = ["backbone=resnet18", "model.pretrained=false", "model.head_channels=8"]


def blocks(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def shrink(monkeypatch):
    def tiny(words, **given):
        return train([*words, *TINY, *([] if "network" in given else DEEPLAB)], **given)

    train = leanseg.train
    monkeypatch.setattr(leanseg, "train", tiny)


@pytest.mark.long
def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    # The training cell once more, in the same kernel.
    again = next(cell.source for cell in notebook.cells if "leanseg.train(" in cell.source)
    again = f"first = run\n{again.replace('baseline=train', 'baseline=none')}\n"
    again += "assert run.folder != first.folder and run.summary['miou'] == first.summary['miou']"
    notebook.cells.append(nbformat.v4.new_code_cell(again))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path, env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    (score,) = (each.data["text/plain"] for each in outputs if each.output_type == "execute_result")
    assert float(score) > 0.8
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert "standard 60/60" in "".join(output.get("text", "") for output in outputs)


@pytest.mark.long
def test_bring_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrink(monkeypatch)
    write_export(tmp_path / "tiles")
    logged, names = [], {}
    mlflow = SimpleNamespace(
        start_run=nullcontext, log_metrics=lambda numbers, step: logged.append((step, numbers))
    )
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    for block in blocks("extend.md"):
        assert block.count("\n") < 20
        exec(block, names)
    for name in ("data", "network", "loss"):
        assert len(losses(tmp_path / "runs" / name)) == 6
    assert names["mask"].shape == (40, 48)
    assert all(0 < loss < 1 for loss in losses(names["run"].folder))
    assert [step for step, _ in logged] == [1, 2, 3, 4, 5, 6, 6]
    assert "loss" in logged[0][1] and "val_miou" in logged[-1][1]
