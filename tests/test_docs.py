"""The docs' Python examples run, on a tiny model in place of the real one, and the reference is whole."""

import re
from pathlib import Path

import pytest

import stepstore as ss
from stepstore.cli import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("page", "figures"), [("README.md", 0), ("docs/tutorial.md", 5)])
def test_examples(page, figures, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), flags=re.DOTALL))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder), {})
    assert capsys.readouterr().out and len(list(tmp_path.glob("*.png"))) == figures


def test_the_reference_names_everything_public():
    named = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert {*ss.__all__, *cli.commands} <= named
