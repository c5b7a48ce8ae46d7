import os
import signal
from types import SimpleNamespace

import distributed
import pytest

from gguf_tools.workers.cluster import on_cluster, tasks_of
from hf2gguf import Error, convert
from support import tiny
from support.commands import run


@pytest.fixture
def cluster():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings, silence_logs=50) as started, distributed.Client(started) as client:
        yield client


def test_two_workers_give_the_same_bytes_also_if_one_is_killed(cluster, mixed, folder, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 64 << 10)
    monkeypatch.setattr("gguf_tools.workers.cluster._MAX_JOBS_IN_TASK", 2)  # so that work is left when a worker dies
    monkeypatch.chdir(tmp_path)
    address, options = cluster.scheduler.address, {"outtype": ["q4_k_m", "nvfp4"], "requantize": True}
    workers = list(cluster.run(os.getpid).values())

    def written(name, **more):
        return [
            (tmp_path / it.output).read_bytes() for it in convert("mixed", f"{name}-{{ftype}}.gguf", **options, **more)
        ]

    def kill_one(done, total):
        if done > total / 3 and len(workers) == 2:
            os.kill(workers.pop(), signal.SIGKILL)

    local = written("local")
    assert written("spread", scheduler=address) == local
    assert all(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert written("maimed", scheduler=address, progress=kill_one) == local and len(workers) == 1

    hub.add("org/tiny", folder)
    run("hf2gguf", "org/tiny", "streamed.gguf", "--scheduler", address, env=hub.env)
    run("hf2gguf", "org/tiny", "downloaded.gguf", env=hub.env)
    assert (tmp_path / "streamed.gguf").read_bytes() == (tmp_path / "downloaded.gguf").read_bytes()

    tiny.edit_tensors(folder, lambda it: it["lm_head.weight"].fill_(float("nan")))
    with pytest.raises(Error, match="holds NaN"):
        convert(folder, "never.gguf", scheduler=address)


def test_joining_a_cluster_is_logged(cluster, caplog):
    with caplog.at_level("INFO", "gguf_tools"), on_cluster(cluster.scheduler.address):
        assert f"Joined the Dask cluster at {cluster.scheduler.address}, which has 2 workers" in caplog.messages


@pytest.mark.parametrize(
    ("megabytes", "lengths"), [([], []), ([0] * 40, [16, 16, 8]), ([3] * 5, [2, 2, 1]), ([20, 1, 1, 20], [1, 2, 1])]
)
def test_jobs_travel_together_within_the_memory_bound(megabytes, lengths):
    jobs = [SimpleNamespace(place=at, result_bytes=size << 20) for at, size in enumerate(megabytes)]
    tasks = list(tasks_of(jobs))
    assert [len(task.jobs) for task in tasks] == lengths
    assert [job for task in tasks for job in task.jobs] == jobs
