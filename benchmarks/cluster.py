"""What a Dask cluster costs for each job, which bounds how many workers can help."""

import os
import time

import distributed

from . import inputs
from .measure import MEMORY_LIMIT_MB, OUT, ours, row


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


def cluster() -> None:
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as started, distributed.Client(started) as client:
        arguments = "hf2gguf", inputs.smol(), OUT, "--outtype", "q4_k_m", "--scheduler", started.scheduler.address
        # The scheduler is in this process, and the driver is the only child that ends.
        scheduler, driver = time.process_time(), _children_seconds()
        run = ours(*arguments, repeats=3)
        scheduler, driver = time.process_time() - scheduler, _children_seconds() - driver
        jobs = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    costs = (
        f"{name} {1000 * seconds / jobs:.1f} ms" for name, seconds in (("driver", driver), ("scheduler", scheduler))
    )
    row("Checkpoint to Q4_K_M, two workers", run, f"{jobs // 3} jobs", *costs, met=run.megabytes < MEMORY_LIMIT_MB)
