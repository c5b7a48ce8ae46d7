"""How near a run comes to the machine's limit: beside a plain copy, and in the share that cannot run in parallel."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks import inputs
from benchmarks.measure import (
    OUT,
    WORK,
    beside_copying,
    convert_hf_to_gguf,
    cpu,
    installed,
    ours,
    row,
    seconds_until,
    timed,
)
from benchmarks.quality import any_importance_matrix

_IN_MEMORY = Path("/dev/shm")
_MOST_COPIES, _MOST_MEGABYTES, _MOST_USER_SECONDS = 1.2, 200, 1.5
_MOST_START_SECONDS = 0.35
_MOST_SERIAL_SHARE = 0.03
_SAMPLES_A_SECOND = 500


def start() -> None:
    """A command says how much it will write just before its first job."""
    commands = {
        "hf2gguf, 49k tokens": ("hf2gguf", inputs.smol("135M"), OUT),
        "gguf-requant": ("gguf-requant", "--type", "q8_0", inputs.smol_bf16("135M"), OUT),
    }
    for work, command in commands.items():
        seconds = seconds_until("Writing", *command)
        row(f"Until the first job: {work}", f"{seconds:.2f} s", met=seconds <= _MOST_START_SECONDS)


def cold() -> None:
    """With an empty cache of kernels, as a new user or a fresh CI runner has."""
    floats = WORK / "between.gguf"
    steps = {
        "The README's example": [
            ("hf2gguf", inputs.smol("135M"), floats),
            ("gguf-requant", "--type", "q4_k_m", floats, OUT),
        ],
        "SmolLM2-1.7B to Q4_K_M": [("hf2gguf", inputs.smol(), OUT, "--outtype", "q4_k_m")],
    }
    for work, commands in steps.items():
        turns = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as kernels, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=kernels):
                turns.append([sum(ours(*it, repeats=1).seconds for it in commands) for _ in ("cold", "warm")])
        first, later = map(statistics.median, zip(*turns, strict=True))
        row(work, f"cold: {first:.2f} s", f"warm: {later:.2f} s")
    floats.unlink()


def avx2() -> None:
    """Our kernels without AVX-512. llama.cpp keeps its native build."""
    if "avx512f" not in cpu():
        row("AVX2 alone", "not measured apart: this CPU has no AVX-512")
        return
    command = sys.executable, "-m", "benchmarks", "grids", "mixes"
    done = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "x86-64-v3"})
    row("All those rows, with AVX2 alone", met=not done.returncode)


def repack() -> None:
    """A slow disk hides what the CPU does, so tmpfs stands for a fast one."""
    for medium, parent in (("tmpfs", _IN_MEMORY), ("disk", WORK)):
        with (
            tempfile.TemporaryDirectory(dir=parent) as name,
            inputs.synthetic(inputs.nvfp4, inputs.NVFP4_CONFIG, layers=30, within=Path(name)) as folder,
        ):
            shards, out = sorted(folder.glob("*.safetensors")), Path(name, "out.gguf")
            run, copy = beside_copying(shards, "hf2gguf", folder, out, repeats=3, out=out)
            copies, size = run.seconds / copy.seconds, sum(shard.stat().st_size for shard in shards)
            cells = [run, f"a copy: {copy}", f"{copies:.2f} copies"]
            out.unlink()
            if medium == "tmpfs":
                upstream = convert_hf_to_gguf(folder, out)
                cells += [f"llama.cpp: {upstream}", f"{upstream.seconds / run.seconds:.1f}x"]
            met = copies <= _MOST_COPIES and run.megabytes < _MOST_MEGABYTES
            row(work := f"NVFP4 checkpoint, {size / 1e9:.1f} GB, on {medium}", *cells, met=met)
            row(f"{work}: user CPU", f"{run.user_seconds:.2f} s", met=run.user_seconds <= _MOST_USER_SECONDS)


def serial() -> None:
    """While one thread holds the GIL, no other runs Python. That share of the jobs' CPU time bounds the speed-up."""
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as name:
        out = Path(name, "out.gguf")
        with inputs.synthetic(inputs.nvfp4, inputs.NVFP4_CONFIG, layers=30, within=Path(name)) as folder:
            _gil_share("Repacking NVFP4", out, folder)
        _gil_share("Checkpoint to Q4_K_M", out, inputs.smol(), "--outtype", "q4_k_m")
        matrix = any_importance_matrix()
        _gil_share("The same with an importance matrix", out, inputs.smol(), "--outtype", "q4_k_m", "--imatrix", matrix)


def _gil_share(work: str, out: Path, source: Path, *options: object) -> None:
    command = [installed("hf2gguf"), source, out, *options]
    before_jobs = timed(*command, "--dry-run").cpu_seconds
    whole = timed(*command).cpu_seconds
    out.unlink()
    samples = out.with_name("samples.txt")
    spy = [installed("py-spy"), "record", "--gil", "--nonblocking", "-f", "raw", "-r", _SAMPLES_A_SECOND, "-o", samples]
    subprocess.run(list(map(str, [*spy, "--", *command])), capture_output=True, check=False)  # it may miss the exit
    out.unlink()
    stacks = [line.rpartition(" ") for line in samples.read_text().splitlines()]
    in_jobs = [(stack, count) for stack, _, count in stacks if "write_plans" in stack or "_bootstrap_inner" in stack]
    held = sum(int(count) for stack, count in in_jobs if "importlib" not in stack) / _SAMPLES_A_SECOND
    share = held / (whole - before_jobs)
    figures = f"GIL held for {held:.2f} s of {whole - before_jobs:.2f} s of CPU", f"{share:.1%}"
    row(work, *figures, met=0 < share < _MOST_SERIAL_SHARE)
