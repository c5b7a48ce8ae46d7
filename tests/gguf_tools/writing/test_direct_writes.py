"""Large files are written past the page cache, with the same bytes."""

import errno
import fcntl
import os

import numpy as np
import pytest

from gguf_tools import Error
from gguf_tools.common.buffers import aligned_with, page_aligned, reused
from gguf_tools.container import types
from gguf_tools.container.values import natural
from gguf_tools.planning.plan import Plan, kept, planned
from gguf_tools.planning.reasons import Cause, Reason
from gguf_tools.storage import thread_writer
from gguf_tools.tensors.sources import constant
from gguf_tools.writing.write_plan import write_plans

pytestmark = [pytest.mark.quick, pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux has O_DIRECT")]

SHAPES = [(700, 96), (1, 32), (3, 32), (900, 1024), (1001, 416)]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file of jobs that begin and end anywhere in a page."""
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 300_000)
    arrays = {f"{at}.weight": np.random.default_rng(at).normal(size=shape) for at, shape in enumerate(SHAPES)}
    plan = Plan({"general.name": natural("x")}, [kept(name, constant(name, it)) for name, it in arrays.items()])
    half = [planned(name, constant(name, it), types.Q8_0, Reason(Cause.ALREADY)) for name, it in arrays.items()]

    def written(name):
        paths = tmp_path / f"{name}-f32.gguf", tmp_path / f"{name}-q8_0.gguf"
        write_plans([{paths[0]: plan}, {paths[1]: Plan(plan.metadata, half)}])
        return [path.read_bytes() for path in paths]

    return written


def direct_writes(monkeypatch, failure=None):
    sizes, real = [], thread_writer.write_all

    def write_all(file, offset, data):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(len(data))
            if failure:
                raise OSError(failure, os.strerror(failure))
        real(file, offset, data)

    monkeypatch.setattr(thread_writer, "write_all", write_all)
    monkeypatch.setattr(thread_writer, "_SMALLEST_DIRECT_FILE", 0)
    return sizes


@pytest.mark.parametrize("failure", [None, errno.EINVAL])
def test_the_bytes_are_the_same_whether_or_not_the_file_system_takes_them(failure, write, monkeypatch):
    expected, sizes = write("cached"), direct_writes(monkeypatch, failure)
    assert write("direct") == expected and sum(sizes) > len(expected[0]) / 2


def test_a_full_disk_is_an_error_and_leaves_nothing(write, tmp_path, monkeypatch):
    direct_writes(monkeypatch, errno.ENOSPC)
    with pytest.raises(Error, match="space"):
        write("direct")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("offset", [0, 32, 4096 * 3 + 1056, 34])
def test_a_jobs_result_needs_no_copy_unless_it_would_lose_its_alignment(offset):
    with aligned_with(offset):
        result = reused(1 << 18, np.uint8)
    result[:] = np.arange(len(result)) % 251
    pages = result[-offset % 4096 :]
    aligned = np.frombuffer(page_aligned(pages.data), np.uint8)
    assert result.ctypes.data % 32 == 0 and aligned.ctypes.data % 4096 == 0 and (aligned == pages).all()
    assert np.shares_memory(aligned, result) == (offset % 32 == 0)
