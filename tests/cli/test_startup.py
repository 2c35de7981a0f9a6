"""A command imports only the libraries that it needs."""

import pkgutil
import subprocess
import sys

import pytest

import stepstore as ss
from stepstore.analysis.probes.kinds import KINDS, UNIT_SCORERS
from stepstore.analysis.text.lengths import SIGN_RULES
from stepstore.arguments import choices
from stepstore.studies.prompt_sets import SUMMARY_TEMPLATES

LIST_IMPORTS = "import sys; from stepstore.cli import main; main(sys.argv[1:]); print(*sys.modules)"
ONLY_FOR_ANALYSES_OR_MODELS = {"xarray", "dask", "distributed", "zarr", "scipy", "matplotlib", "torch"}


def imported_by(*args):
    done = subprocess.run([sys.executable, "-c", LIST_IMPORTS, *args], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("args", [["--help"], ["study", "length-units", "--help"]])
def test_help_imports_no_numerical_library(args):
    assert imported_by(*args) & {"click", "numpy", "pandas", *ONLY_FOR_ANALYSES_OR_MODELS} == {"click"}


def test_info_imports_nothing_for_analyses(run):
    assert imported_by("info", run.path) & {"pandas", *ONLY_FOR_ANALYSES_OR_MODELS} == {"pandas"}


def test_no_module_would_shadow_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(ss.__path__)} & set(ss.__all__)


def test_the_listed_choices_are_those_that_the_code_has():
    assert (tuple(KINDS), tuple(UNIT_SCORERS)) == (choices.PROBE_KIND_NAMES, choices.UNIT_SCORER_NAMES)
    assert tuple(SIGN_RULES) == choices.SIGN_RULE_NAMES and set(SUMMARY_TEMPLATES) < set(choices.TASKS)
