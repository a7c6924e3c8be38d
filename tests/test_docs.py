"""The manual against the product: its commands are taken, its links lead somewhere."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest

from leanseg.cli import main
from leanseg.config.load import leaves, load_config
from leanseg.config.saved import as_yaml
from leanseg.help import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A line of a code block, or inline code. `$ leanseg …` shows a mistake, and is left out.
COMMAND = re.compile(
    rf"(?:^ *|`)(?:leanseg ({'|'.join(COMMANDS)})|(?:python|torchrun .*) train\.py) ([^`#\n…]*)",
    re.MULTILINE,
)


def text_of(page):
    return page.read_text(encoding="utf-8").replace("\\\n", " ")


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


def test_every_key_is_in_the_manual():
    manual = "".join(map(text_of, PAGES))
    for key, _ in leaves(asdict(load_config(["data=custom"]))):
        section, _, name = key.rpartition(".")
        shared = section in ("evaluate", "predict") and f"| `{name}` |" in manual
        whole = re.search(rf"(?<![\w.]){re.escape(key)}(?!\w)", manual)
        assert name in ("name", "overrides", "from_python") or shared or whole, key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"
