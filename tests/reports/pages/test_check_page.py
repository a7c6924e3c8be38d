"""The check's page, and names in the tables that it writes and reads back."""

import csv
import json
import shutil

import numpy as np
import PIL.Image

from leanseg.cli import main
from leanseg.data.io.tables import read_csv, write_csv
from tests.commands.training import write_export
from tests.reports.pages.reading import NAMES, Page


def check(root, out, *more):
    return main(["check", "data=custom", f"data.root={root}", "data.crop=32", f"out={out}", *more])


def cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [cell for row in csv.reader(file) for cell in row]


def test_the_page_has_the_problems_the_shares_and_what_was_not_used(tmp_path):
    root = write_export(tmp_path / "data")
    (root / "classes.json").write_text(json.dumps(NAMES))
    (root / "train/images/train0.png").write_bytes(b"cut")
    (root / "a&amp;b.docx").touch()
    assert check(root, tmp_path / "out") == 2
    page = Page(tmp_path / "out/check.html")
    assert "9 pairs, 1 error" in page.text["verdict"] and "train0.png" in page.text["problems"]
    val = np.array([PIL.Image.open(path) for path in (root / "val/masks").iterdir()])
    shares = [(name, f"{(val == label).mean():.2%}") for label, name in enumerate(NAMES)]
    assert [(row[1], row[5]) for row in page.rows["classes"][1:4]] == shares
    assert page.rows["unused"][1][0] == "a&amp;b.docx" and page.pictures["samples"]

    two = tmp_path / "two"  # each label has two images, so the check has to ask
    for source, name in (("images", "S1"), ("images", "S2"), ("masks", "masks")):
        shutil.copytree(root / "val" / source, two / name)
    assert check(two, tmp_path / "out") == 2
    page = Page(tmp_path / "out/check.html")
    assert "data.images=S1" in page.text["problems"] and "classes" not in page.text


def test_the_checks_tables_hold_no_formula_and_give_the_same_data_back(tmp_path):
    root, names = write_export(tmp_path / "data"), ["=1+1", "@sum", "-x"]
    (root / "classes.json").write_text(json.dumps(names))
    for kind in ("images", "masks"):
        (root / "train" / kind).rename(root / f"={kind}")
        for number, path in enumerate(sorted((root / "val" / kind).iterdir())):
            path.rename(root / f"={kind}" / f"+{number}.png")
    (root / "@notes.docx").touch()
    first, second = tmp_path / "first", tmp_path / "second"
    assert check(root, first) == 0
    written = [cell for path in first.glob("*.csv") for cell in cells(path)]
    assert {"'=1+1", "'=images/+0.png", "'@notes.docx"} < set(written)
    assert not [cell for cell in written if cell.startswith(tuple("=+-@"))]
    tables = [f"data.{name}={first / name}.csv" for name in ("pairs", "classes")]
    assert check(root, second, *tables) == 0
    old, new = (json.loads((out / "check.json").read_text()) for out in (first, second))
    assert [entry["name"] for entry in new["classes"]] == names
    assert (old["classes"], old["splits"]) == (new["classes"], new["splits"])


def test_a_names_own_apostrophe_comes_back(tmp_path):
    names = ["'90s.png", "'=x", "''-1", "'tis", "=x", "7", "it's"]
    write_csv(tmp_path / "t.csv", [["name"], *([name] for name in names)])
    assert [row["name"] for row in read_csv(tmp_path / "t.csv", ["name"]).values()] == names
