"""What a Dask cluster costs its driver and its scheduler, which bounds how many workers can help."""

import os
import time

import distributed

from . import inputs
from .measure import MEMORY_LIMIT_MB, OUT, ours, row

_REPEATS = 3


def _scheduler_seconds() -> float:
    """It runs on this process's other threads."""
    return time.process_time() - time.thread_time()


def _driver_seconds() -> float:
    """The driver is the only child that ends."""
    return os.times().children_user + os.times().children_system


def cluster() -> None:
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as started, distributed.Client(started) as client:
        arguments = "hf2gguf", inputs.smol(), OUT, "--outtype", "q4_k_m", "--scheduler", started.scheduler.address
        scheduler, driver = _scheduler_seconds(), _driver_seconds()
        run = ours(*arguments, repeats=_REPEATS)
        scheduler, driver = _scheduler_seconds() - scheduler, _driver_seconds() - driver
        tasks = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    costs = f"driver {driver / _REPEATS:.2f} s of CPU", f"scheduler {scheduler / _REPEATS:.2f} s of CPU"
    met = run.megabytes < MEMORY_LIMIT_MB
    row("Checkpoint to Q4_K_M, two workers", run, f"{tasks // _REPEATS} tasks", *costs, met=met)
