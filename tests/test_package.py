"""The package as it is installed elsewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[1]
WITHOUT_MODEL_EXTRA = """
import importlib.machinery as machinery, sys
find, hidden = machinery.PathFinder.find_spec, {"torch", "transformers", "peft", "accelerate", "bitsandbytes"}
machinery.PathFinder.find_spec = lambda name, *args, **kwargs: None if name in hidden else find(name, *args, **kwargs)
from stepstore.cli import main
commands = "info", "dla --heads", "cwa --target n", "probe", "units --site embed", "evaluate", "report"
for command in (*commands, "probe --kind mlp"):
    main([*command.split(), sys.argv[1]])
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs Python outside the checkout, with the package installed from a wheel ahead of any other copy."""
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "stepstore", folder / "source/stepstore")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"],
        cwd=folder,
        check=True,
    )
    environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
    return folder, lambda *args: subprocess.run(
        [sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_demo(installed, tmp_path):
    folder, python = installed
    done = python("-m", "stepstore", "demo", "--model", tiny.save(tmp_path / "tiny", max_position_embeddings=512))
    assert done.returncode == 0 and "random_x2" in done.stdout, done.stderr
    page = (folder / "stepstore-demo/report.html").read_text("utf-8")
    assert "CWA by layer and head" in page and "const showMap" in page and "Left out" not in page


def test_analyses_need_no_torch(installed, run):
    done = installed[1]("-c", WITHOUT_MODEL_EXTRA, run.path)
    assert "rouge_l" in done.stdout and "Wrote report.html" in done.stdout, done.stderr
    assert done.stderr.endswith("pip install '.[model]'\n"), done.stderr


def test_make_gpu_runs_at_a_toy_size_and_cleans_up(tmp_path):
    options = [f"GPU_PYTHON={sys.executable}", f"GPU_OPTIONS=--folder {tmp_path}"]
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}
    done = subprocess.run(["make", "gpu", *options], cwd=ROOT, env=without_gpu, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ratios = re.findall(r": ([\d.]+) \(the target", done.stdout)
    assert len(ratios) == 4 and "skipped" in done.stdout and not list(tmp_path.iterdir())
