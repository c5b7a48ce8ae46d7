import logging
import os
import signal
import subprocess
from functools import partial
from io import FileIO
from pathlib import Path
from types import SimpleNamespace

import distributed
import pytest

from gguf_tools.planning.global_scales import _Measure
from gguf_tools.storage.outputs import PendingFile
from gguf_tools.workers.cluster import on_cluster, tasks_of
from hf2gguf import Error, convert
from tests.support import tiny
from tests.support.commands import line, run
from tests.support.killing import finished, killed

SETTINGS = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


@pytest.fixture
def cluster():
    with distributed.LocalCluster(**SETTINGS, silence_logs=50) as started, distributed.Client(started) as client:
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
    assert [len(task) for task in tasks] == lengths
    assert [job for task in tasks for job in task] == jobs


@pytest.fixture
def small_tasks(monkeypatch):
    """As `killed` has them."""
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 64 << 10)
    monkeypatch.setattr("gguf_tools.workers.cluster._MAX_JOBS_IN_TASK", 1)
    monkeypatch.setattr("gguf_tools.storage.ranges.PAGE", 4096)


@pytest.mark.parametrize("folder_is", ["shared", "not there", "another of that name"])
def test_who_writes(mixed, out, tmp_path, small_tasks, monkeypatch, caplog, folder_is):
    """The workers are threads here, so that they can be shown another disk."""
    whole = Path(convert(mixed, tmp_path / "whole.gguf", outtype="f32").output).read_bytes()
    through_driver, write_at = [], PendingFile.write_at

    def counted(output, offset, data):
        through_driver.append(len(data))
        write_at(output, offset, data)

    monkeypatch.setattr(PendingFile, "write_at", counted)
    monkeypatch.setattr(logging.getLogger("gguf_tools"), "handlers", [caplog.handler])
    if folder_is != "shared":
        other = tmp_path / "other" if folder_is == "another of that name" else tmp_path / "no/such"
        monkeypatch.setattr("gguf_tools.writing.from_cluster.open_to_write", lambda _: FileIO(other, "w"))
    with distributed.LocalCluster(**SETTINGS, processes=False, protocol="tcp", silence_logs=50) as started:
        convert(mixed, out, outtype="f32", scheduler=started.scheduler_address)
    assert out.read_bytes() == whole and list(out.parent.iterdir()) == [out]
    assert ("all bytes pass through this machine" in caplog.text) == (folder_is != "shared")
    share = sum(through_driver) / len(whole)
    assert share < 0.2 if folder_is == "shared" else share > 0.99


def test_the_pass_for_global_scales_is_resumed(mixed, out, tmp_path, small_tasks, monkeypatch):
    options = {"outtype": "nvfp4", "requantize": True}
    peak, measured, allowed, shares = _Measure.__call__, [], [5], []

    def until_an_outage(job):
        if len(measured) >= allowed[0]:
            raise Error("an outage")
        measured.append((job.source.origin, job.start))
        return peak(job)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(_Measure, "__call__", until_an_outage)
    monkeypatch.setattr("gguf_tools.workers.cluster._MAX_TASKS_IN_FLIGHT", 1)
    with distributed.LocalCluster(**SETTINGS, processes=False, protocol="tcp", silence_logs=50) as started:
        run_there = partial(convert, mixed, out, **options, resume=True, scheduler=started.scheduler_address)
        with pytest.raises(Error, match="an outage"):
            run_there()
        allowed[0] = 10**9
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                run_there(progress=interrupt)
    assert len(measured) == len(set(measured)) > 5
    convert(mixed, out, **options, resume=True, progress=lambda done, total: shares.append(done / total))
    assert shares[0] > 1 / 2
    assert out.read_bytes() == Path(convert(mixed, tmp_path / "whole.gguf", **options).output).read_bytes()


@pytest.mark.sweep
def test_the_driver_is_killed_again_and_again(cluster, mixed, out, tmp_path):
    arguments = "hf2gguf.cli.convert", mixed, out, "--resume", "--scheduler", cluster.scheduler.address
    for share in (0.2, 0.5, 0.8):
        killed(share, *arguments)
    assert finished(*arguments) >= 0.8 and list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == Path(convert(mixed, tmp_path / "whole.gguf").output).read_bytes()


@pytest.mark.sweep
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_a_lost_cluster_is_an_error_and_the_work_goes_on_without_it(mixed, out, tmp_path, small_tasks, lost, stop):
    """A stopped process is like a machine that has lost its power: it does not even hang up."""
    found, processes, shares = tmp_path / "scheduler.json", {}, []

    def lose(done, total):
        if done > total / 4:
            processes[lost].send_signal(stop)

    try:
        for role, flags in (("scheduler", ["--port", 0]), ("worker", ["--nthreads", 1, "--no-nanny"])):
            flags += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = line("dask", role, "--scheduler-file", found, *flags)
            processes[role] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        with distributed.Client(scheduler_file=found, set_as_default=False) as client:
            address = client.scheduler.address
        with pytest.raises(Error, match=f"Lost the (last )?Dask {lost}"):
            convert(mixed, out, outtype="f32", scheduler=address, resume=True, progress=lose)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    convert(mixed, out, outtype="f32", resume=True, progress=lambda done, total: shares.append(done / total))
    assert 1 / 4 < shares[0] < 1
    assert out.read_bytes() == Path(convert(mixed, tmp_path / "whole.gguf", outtype="f32").output).read_bytes()
