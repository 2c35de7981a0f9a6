"""The package as it is installed elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
WITHOUT_MODEL_EXTRA = """
import importlib.machinery as machinery, sys
find, hidden = machinery.PathFinder.find_spec, {"torch", "transformers", "peft", "accelerate", "bitsandbytes"}
machinery.PathFinder.find_spec = lambda name, *args, **kwargs: None if name in hidden else find(name, *args, **kwargs)
from stepstore.cli import main
commands = "info", "dla --heads", "cwa --target n --allow-cut-off", "probe", "units --site embed", "evaluate", "report"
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
    assert "CWA by layer and head" in page and "function showView" in page and "Left out" not in page


def test_analyses_need_no_torch(installed, run):
    done = installed[1]("-c", WITHOUT_MODEL_EXTRA, run.path)
    assert "rouge_l" in done.stdout and "Wrote report.html" in done.stdout, done.stderr
    assert done.stderr.endswith("pip install '.[model]'\n"), done.stderr


def test_the_gpu_targets_run_at_a_toy_size_and_clean_up(tmp_path):
    disk, profiles = tmp_path / "disk", tmp_path / "profiles"
    disk.mkdir()
    options = [f"GPU_PYTHON={sys.executable}", f"GPU_OPTIONS=--folder {disk} --profiles {profiles}"]
    options += ["TEST_OPTIONS=-k edits", f"NODE_PACKAGES={tmp_path}/packages"]
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}
    done = subprocess.run(["make", "gpu", *options], cwd=ROOT, env=without_gpu, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout and "of the disk's" in done.stdout and "times the speed of" in done.stdout
    prefill, decoding = re.search(r"\| one layer \| 8 \| (\d+) \| - \| (\d+) \|", done.stdout).groups()
    assert int(prefill) > 0 < int(decoding) and (profiles / "one-layer.json.gz").stat().st_size > 1000
    assert not list(disk.iterdir())


def test_a_node_gets_only_the_wheels_that_it_lacks(tmp_path):
    for name in ("numpy", "not_on_the_node"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
            wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
    subprocess.run([sys.executable, ROOT / "scripts/wheels.py", "unpack", tmp_path, tmp_path / "site"], check=True)
    assert [path.name for path in (tmp_path / "site").glob("*.py")] == ["not_on_the_node.py"]
