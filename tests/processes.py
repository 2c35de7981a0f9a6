"""Processes for tests. They are forks of one server that has imported torch already, which saves each eight seconds."""

import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal

import dask
import distributed
import torch

import stepstore as ss
from stepstore.cli import main

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = ["stepstore.extraction.jobs.cluster_host", "transformers.models.llama.modeling_llama", __name__]


def _start_server():
    _FORKS.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


def forking_workers():
    """Return a context in which Dask forks its workers. On a GPU it does not, since CUDA does not survive a fork."""
    if torch.cuda.is_available():
        return dask.config.set({})
    _start_server()
    return dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})


def loopback_cluster(**options):
    dashboard = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return distributed.LocalCluster(host="127.0.0.1", **dashboard, **options)


def started(function, *args):
    _start_server()
    process = _FORKS.Process(target=function, args=args)
    process.start()
    return process


def run_command(arguments, error_file):
    # A test run that a shell put in the background ignores Ctrl-C, and so would its child.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(error_file, "w") as errors:
        os.dup2(errors.fileno(), 2)
    main(arguments)


def sweep_with_few_files(run_path, n_conditions):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    ss.sweep(run_path, {f"x{n}": ss.Scale(ss.Target("mlp_out", 0), n) for n in range(n_conditions)})
