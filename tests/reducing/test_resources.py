"""Tasks share the cores while they run, and leave the process as they found it."""

from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

from stepstore.reducing import resources


def blas_threads():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}


def test_the_limit_on_blas_lasts_until_the_last_task_ends_in_whichever_thread(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 3)
    before = blas_threads()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        for threads in ((first_thread, second_thread), (second_thread, first_thread)):
            tasks = [resources.task_resources(1, 0) for _ in threads]
            for thread, task in zip(threads, tasks, strict=True):
                assert thread.submit(task.__enter__).result() == 3
            for thread, task in zip(threads, tasks, strict=True):
                assert thread.submit(blas_threads).result() == {3}
                thread.submit(task.__exit__, None, None, None).result()
            assert blas_threads() == before
