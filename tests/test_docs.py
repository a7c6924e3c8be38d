"""The manual against the product: its examples run, its links lead somewhere."""

import csv
import importlib.util
import json
import re
import shlex
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import mkdocs.commands.build
import mkdocs.config
import numpy as np
import PIL.Image
import pytest

import leanseg.ops
from leanseg.cli import main
from leanseg.commands import sample
from leanseg.config.commands import ViewsConfig
from leanseg.config.help import COMMANDS
from leanseg.config.load import leaves, load_config
from leanseg.config.saved import as_yaml
from scripts import key_table

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FILLED_IN = ("overrides", "from_python")  # by leanseg, and not by a user
OTHER_TRAINERS = ("lightning", "transformers")
SET_UP = "python3 scripts/run.py"
TINY = ["backbone=resnet18", "model.pretrained=false", "model.head_channels=8", "baseline=none"]
TINY += ["data.crop=32", "data.batch=2", "data.workers=0", "train.steps=2"]
# A line of a code block, or inline code. `$ leanseg …` shows a mistake, and is left out.
COMMAND = re.compile(
    rf"(?:^ *|`)(?:leanseg ({'|'.join(COMMANDS)})|(?:python|torchrun .*) train\.py) ([^`#\n…]*)",
    re.MULTILINE,
)


def text_of(page):
    return page.read_text(encoding="utf-8").replace("\\\n", " ")


@pytest.mark.long
def test_every_command_in_the_manual_is_taken(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    files = re.findall(r"```yaml\n(.*?)```", text_of(ROOT / "docs/configuration.md"), re.DOTALL)
    for name, text in zip(("experiment/roads.yaml", "roads.yaml"), files, strict=True):
        (tmp_path / "mine" / name).write_text(text)
    commands = [found for page in PAGES for found in COMMAND.findall(text_of(page))]
    assert len(commands) > 30
    for command, settings in commands:
        words = shlex.split(settings)
        for run in re.findall(r"(?:resume=|weights=|--config-path )(runs/\w+|RUN)", settings):
            data = ["data=camvid"] if "val_split" in settings else ["data=custom", "data.root=x"]
            Path(run).mkdir(parents=True, exist_ok=True)
            Path(run, "config.yaml").write_text(as_yaml(load_config(data)))
        status = main([command or "train", *words, "--cfg"])
        assert status == 0, (command, settings, capsys.readouterr().err)


def test_the_table_of_keys_is_current_and_whole():
    table = text_of(key_table.PAGE)
    assert table == key_table.page(), "run: python -m scripts.key_table"
    views = {each.name for each in fields(ViewsConfig)}
    for key, _ in leaves(asdict(load_config(["data=custom"]))):
        section, _, name = key.rpartition(".")
        row = name if section in ("evaluate", "predict") and name in views else key
        assert f"| `{row.removesuffix('.name')}` |" in table or key in FILLED_IN, key


def test_the_public_interface_is_on_its_page():
    page = text_of(ROOT / "docs/python.md")
    names = [*leanseg.__all__, *leanseg.ops.__all__, *COMMANDS]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", page)] == []


def test_the_manual_builds(tmp_path):
    config = mkdocs.config.load_config(
        str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path), strict=True
    )
    mkdocs.commands.build.build(config)
    assert (tmp_path / "tutorial/index.html").is_file()


def run_page(page, monkeypatch, between_blocks=lambda: None):
    """Every command and Python block in order, with a tiny network and run."""
    train, names = leanseg.train, {}
    monkeypatch.setattr(leanseg, "train", lambda words: train([*words, *TINY]))
    monkeypatch.setattr(sample, "PAIRS", {"train": 8, "val": 2})
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text_of(page), re.DOTALL):
        between_blocks()
        if language == "python":
            exec(block, names)
            continue
        for line in block.splitlines():
            program, *words = shlex.split(line.replace(SET_UP, "leanseg"), comments=True)
            if [program, *words[:1]] == ["cp", "-r"]:
                shutil.copytree(*words[1:])
                continue
            assert program == "leanseg"
            if words != ["test"]:  # which is running
                assert main([*words, *(TINY if words[0] == "train" else [])]) == 0, line
    return names


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(ROOT / "README.md", monkeypatch)
    assert names["mask"].shape == sample.SIZE
    assert len(list(Path("masks").glob("*.png"))) == sample.PHOTOS
    assert len(list(Path("runs").glob("*/report.html"))) == 3


@pytest.mark.long
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(ROOT / "docs/tutorial.md", monkeypatch)
    assert list(names["model"].classes) == ["background", "disc", "ring", "stripes", "spots"]
    assert np.array_equal(names["mask"], PIL.Image.open("masks/0.png"))
    for path in re.findall(r"`((?:runs|masks|sample)/[^` ]*)`", text_of(ROOT / "docs/tutorial.md")):
        assert Path(path).exists(), path


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_the_recipe_for_measuring_runs(tmp_path, monkeypatch, thin_resnet18):
    monkeypatch.chdir(tmp_path)
    names = run_page(ROOT / "docs/measure.md", monkeypatch)
    written = [row for row in rows_of("masks/measurements.csv") if row["image"] == "0.png"]
    areas = np.bincount(names["mask"].ravel(), minlength=5) / 16
    for rows in (written, names["rows"]):
        assert [float(row["area"]) for row in rows] == pytest.approx(areas)
    assert min(int(row["pixels"]) for row in rows_of("masks/objects.csv")) >= 20


def test_the_recipe_for_labelling_in_rounds_runs(tmp_path, monkeypatch, thin_resnet18):
    def check_one_in_labelme():
        for path in Path("sample").rglob("new_labels/1.json"):
            document = json.loads(path.read_text()) | {"flags": {"checked": True}}
            path.write_text(json.dumps(document, indent=2))

    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/rounds.md", monkeypatch, check_one_in_labelme)
    first, second = (
        {(row["image"], row["split"]) for row in rows_of(f"runs/round_{n}/tables/pairs.csv")}
        for n in (1, 2)
    )
    assert second == first | {("train/new/1.png", "train")}
    assert leanseg.load("runs/round_2").classes == leanseg.load("runs/round_1").classes


def test_the_sample_never_replaces_files(tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    assert main(["sample", f"out={tmp_path}"]) == 2
    assert "is there already" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("name", ["layer", "convert", "loss"])
def test_the_python_of_ops_runs(name, tmp_path, monkeypatch):
    """The examples for other trainers run only where those are installed."""
    monkeypatch.chdir(tmp_path)
    missing = [each for each in OTHER_TRAINERS if importlib.util.find_spec(each) is None]
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text_of(ROOT / f"docs/{name}.md"), re.DOTALL):
        code = compile(block, name, "exec")
        if not any(f"import {each}" in block for each in missing):
            exec(code, names)
    assert names.keys() & set(leanseg.ops.__all__)


def test_the_readmes_figures_are_those_of_the_benchmarks():
    def rows(page, *starts):
        of_gpus = text_of(page).partition("## Memory on a CPU")[0]
        lines = [line for line in of_gpus.splitlines() if line.startswith(starts)]
        return [[cell.strip(" *") for cell in line.split("|")[2:-1]] for line in lines]

    batches, memory, time = rows(ROOT / "README.md", "| **Batch", "| Activation", "| Step")
    page = ROOT / "docs/benchmarks.md"
    assert batches == [rows(page, f"| {arm} |")[0][0] for arm in ("stock", "default", "`max`")]
    steps = [rows(page, start)[-1] for start in ("| ResNet-101, stock", "| default |", "| `max` |")]
    assert [memory, time] == [[row[column] for row in steps] for column in (1, 3)]
