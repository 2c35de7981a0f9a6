"""Gather the packages that `make gpu` needs as wheels, and unpack on an offline node those that it lacks.

This script runs before anything is installed, so it uses only pip and, on the node, transformers' own `packaging`.
"""

import argparse
import configparser
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# These require torch, which the node has and which must not be downloaded. Their other needs are stepstore's too.
ON_TOP_OF_TORCH = ["accelerate", "peft"]
RELEASED_TOGETHER = {"dask", "distributed"}
WITHOUT_A_WHEEL = "rouge-score"  # No GPU test uses it.


def requirements():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options"]["install_requires"].strip().splitlines()
    return [line for line in lines if not line.startswith(WITHOUT_A_WHEEL)] + ["pytest", "setuptools"]


def gather(folder, python, machine, only):
    # pip takes a wheel only if its version of glibc is listed exactly.
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", *(f"_2_{n}" for n in range(17, 29)))]
    download = [*PIP, "download", "--only-binary=:all:", f"--python-version={python}", *platforms]
    download += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    for old in folder.glob("*.whl"):  # Two versions of one package could not both be unpacked.
        old.unlink()
    if not only:
        subprocess.run([*download, *requirements()], check=True)
    subprocess.run([*download, "--no-deps", *(only or ON_TOP_OF_TORCH)], check=True)


def is_lacking(name):
    """Tell whether the node lacks a package, or has a version that stepstore cannot use."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    installed = next(iter(importlib.metadata.distributions(name=name)), None)
    wanted = [
        each for each in map(Requirement, requirements()) if canonicalize_name(each.name) == canonicalize_name(name)
    ]
    return installed is None or not all(each.specifier.contains(installed.version, prereleases=True) for each in wanted)


def unpack(folder, target):
    """Install into a folder of its own, since a node's Python is often shared or read-only."""
    shutil.rmtree(target, ignore_errors=True)
    wheels = {wheel.name.partition("-")[0]: wheel for wheel in folder.glob("*.whl")}
    names = set(filter(is_lacking, wheels))
    if names & RELEASED_TOGETHER:
        names |= RELEASED_TOGETHER & wheels.keys()
    lacking = [wheels[name] for name in names]
    if lacking:
        install = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore"]
        subprocess.run([*install, f"--target={target}", *lacking], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    gathering = commands.add_parser("gather")
    gathering.add_argument("folder", type=Path)
    gathering.add_argument("--python", required=True, help="the node's version of Python")
    gathering.add_argument("--machine", required=True, help="what `uname -m` prints on the node")
    gathering.add_argument("--only", nargs="*", help="gather only these packages, without what they require")
    gathering.set_defaults(command=gather)
    unpacking = commands.add_parser("unpack")
    unpacking.add_argument("folder", type=Path)
    unpacking.add_argument("target", type=Path)
    unpacking.set_defaults(command=unpack)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)
