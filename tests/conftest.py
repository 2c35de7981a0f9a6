import gc
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch
from helpers import LONG_JOB, record
from pretend_cuda import pretend_gpu
from static_server import serving

import stepstore as ss
from stepstore.cli import main
from stepstore.store.folders.local import LocalFolder

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Without keys, boto3 would ask a cloud machine's own service.
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin beside another test process slow both tenfold
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_configure():
    """The tests write many small files, which is faster in memory. A container may have little room there."""
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4e9:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_addoption(parser):
    parser.addoption("--one-gpu-kind", action="store_true", help="run GPU tests on the real GPU, or else a pretend one")


def pytest_collection_modifyitems(config, items):
    if config.getoption("one_gpu_kind"):
        wanted = "gpu" if torch.cuda.is_available() else "pretend_gpu"
        items[:] = [item for item in items if item.get_closest_marker(wanted)]
    else:  # The longest files go first, so that no worker is left with one at the end.
        longest = [
            f"test_{name}.py"
            for name in ("package", "studies", "keeping_place", "report", "compact", "docs", "api_docs")
        ]
        items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """Keep the garbage collector from walking torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """Syncing is slow, and only a power cut needs it. A test of its own checks that it is asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def prompt_rows():
    return [
        {"prompt": f"{prompt} {i}", "n": 1 + i % 3, "group": "ab"[i % 2], "source": "a b c d", "reference": "a dog"}
        for i, prompt in enumerate(tiny.PROMPTS * 3)
    ]


@pytest.fixture(scope="session")
def run(tmp_path_factory, model_folder, prompt_rows):
    """21 prompts in blocks of 4, with every default array. Tests must not change it."""
    return record(tmp_path_factory.mktemp("shared") / "store", model_folder, prompt_rows, max_new_tokens=20)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, model_folder):
    return record(tmp_path_factory.mktemp("whole"), model_folder, **LONG_JOB)


@pytest.fixture(
    params=[pytest.param("pretend", marks=pytest.mark.pretend_gpu), pytest.param("real", marks=pytest.mark.gpu)]
)
def gpu(request):
    """A function that returns a context in which there is a GPU."""
    return pretend_gpu if request.param == "pretend" else nullcontext


@pytest.fixture(scope="module")
def browser():
    from browsing import started  # A GPU node runs its tests without Playwright.

    with started() as chromium:
        yield chromium


@pytest.fixture
def own_run(run, tmp_path):
    """A copy of `run` in `tmp_path / "store"`."""
    shutil.copytree(run.path.removesuffix("/tiny/main"), tmp_path / "store")
    return ss.open_run(tmp_path / "store/tiny/main")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in `tmp_path`. It must succeed, or with `fails` print that in a one-line error."""
    monkeypatch.chdir(tmp_path)

    def invoke(*args, fails=None, status=None):
        capsys.readouterr()
        code = 0
        try:
            main(list(map(str, args)))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        if fails is None:
            assert code == (status or 0), err
        else:
            assert code and fails in err and len(err.strip().splitlines()) == 1, err
        return SimpleNamespace(out=out, err=err)

    return invoke


@pytest.fixture
def any_evidence(monkeypatch):
    """Let the examples of `scaling_for` run on a random model, whose texts are no evidence for any change."""
    monkeypatch.setattr("stepstore.intervention.scaling._require_evidence", lambda *_: None)


@pytest.fixture
def web(tmp_path):
    """A web server of `tmp_path`."""
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def reads(monkeypatch):
    """The (path, bytes) of every read from a local store."""
    log, get_each = [], LocalFolder.get_each

    def logged(self, key, byte_ranges):
        for data in get_each(self, key, byte_ranges):
            log.append((f"{self}/{key}", len(data or b"")))
            yield data

    monkeypatch.setattr(LocalFolder, "get_each", logged)
    return log
