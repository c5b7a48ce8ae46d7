"""Whatever stops a run, the earlier output is intact, and nothing half written looks finished."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from gguf_tools import Error, check, requantize
from support.commands import run

# The command, held in its first job.
STALLED = """
import sys, time, gguf_tools.writing.jobs as jobs
from gguf_tools.cli.requant import main
jobs.Job.__call__ = lambda job: (print("stalled", flush=True), time.sleep(600))
main(sys.argv[1:])
"""


@pytest.fixture
def earlier(out):
    out.parent.mkdir()
    out.write_bytes(b"earlier")
    yield out
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"earlier"]


def stopped(number, source, target):
    command = [sys.executable, "-c", STALLED, "--type", "q8_0", source, target]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("stalled")
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    return process.returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_does_not_wait_for_jobs(clean_gguf, earlier, number):
    assert stopped(number, clean_gguf, earlier) == 128 + number


def test_what_a_kill_leaves_never_loads_and_does_not_pile_up(clean_gguf, out):
    out.parent.mkdir()
    out.write_bytes(b"earlier")
    for _ in range(2):
        stopped(signal.SIGKILL, clean_gguf, out)
        (left,) = set(out.parent.iterdir()) - {out}
        assert not left.read_bytes().startswith(b"GGUF") and out.read_bytes() == b"earlier"
    requantize(clean_gguf, out, type="q8_0")
    assert list(out.parent.iterdir()) == [out]


def test_a_disk_that_fills(clean, earlier):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    assert "Cannot write" in run("hf2gguf", clean, earlier, code=1, preexec_fn=limit).stderr


def test_a_workers_exception(clean_gguf, earlier, monkeypatch):
    monkeypatch.setattr("gguf_tools.writing.jobs.encode", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        requantize(clean_gguf, earlier, type="q8_0")


def test_a_source_that_shrinks(clean_gguf, tmp_path, earlier):
    source = shutil.copy(clean_gguf, tmp_path / "in.gguf")
    with pytest.raises(Error, match="changed while it was being read"):
        requantize(source, earlier, type="q8_0", progress=lambda *_: os.truncate(source, 1 << 20))


def test_two_runs_at_one_target(clean_gguf, out):
    both_writing = Barrier(2)

    def write(kind):
        waits = [both_writing]
        requantize(clean_gguf, out, type=kind, progress=lambda *_: waits and waits.pop().wait(60))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, ["q8_0", "q4_k"]))
    assert list(out.parent.iterdir()) == [out] and check(out).passed
