"""Calibration on a GPU, with random weights in the shapes of Llama 3 8B. It needs no network."""

import contextlib
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.measure import OUT, WORK, ours, row

_SHAPES = {"layers": 32, "hidden": 4096, "vocab_size": 128256}
_MOST_SECONDS, _LEAST_BUSY_PERCENT = 300, 50
_UTILIZATION = ("nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop=1")


def gpu() -> None:
    from hf2gguf.running.devices import open_device
    from tests.support import tiny

    work, device = "An 8B's shapes to Q4_K_M, 64 chunks", open_device("auto")
    if device.is_host:
        row(work, "not measured: there is no GPU here")
        return
    untied = {"tie_word_embeddings": False, "max_position_embeddings": 8192, "head_dim": 128}
    with (
        tempfile.TemporaryDirectory(dir=WORK) as name,
        inputs.synthetic(inputs.bf16, None, base=tiny.build(Path(name, "base")), **_SHAPES, **untied) as folder,
        _utilization() as percents,
    ):
        run = ours("hf2gguf", folder, OUT, "--outtype", "q4_k_m", "--calibrate", "builtin", "--chunks", 64, repeats=1)
    OUT.unlink()
    row(f"{work}, on {device.label}", run, met=run.seconds < _MOST_SECONDS)
    if percents:
        busy = statistics.mean(percents)
        row(f"{work}: the GPU was busy", f"{busy:.0f}% of the time", met=busy > _LEAST_BUSY_PERCENT)
    else:
        row(f"{work}: the GPU was busy", "not measured: that takes nvidia-smi")


@contextlib.contextmanager
def _utilization() -> Iterator[list[int]]:
    """A percentage for each second, once the block has ended."""
    percents: list[int] = []
    if not shutil.which(_UTILIZATION[0]):
        yield percents
        return
    with subprocess.Popen(_UTILIZATION, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield percents
        finally:
            process.terminate()
        percents += [int(word) for word in process.communicate()[0].split() if word.isdigit()]
