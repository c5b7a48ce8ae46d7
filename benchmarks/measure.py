"""Time whole processes, and watch their memory. Linux only: memory is read from /proc."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from gguf_tools.workers.threads import usable_cores

CACHE = Path(__file__).parents[1] / ".cache"
WORK = CACHE / "bench"
OUT = WORK / "out.gguf"
THREADS = usable_cores()
MEMORY_LIMIT_MB = 500
missed: list[str] = []


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s" + (f", {self.megabytes:.0f} MB" if self.megabytes else "")


def timed(*command: object, memory: str = "VmHWM") -> Run:
    os.sync()  # so that no run pays for the writes of the one before
    peak = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(OSError):
                found = re.search(rf"{memory}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise ChildProcessError(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return Run(seconds, peak * 1024 / 1e6)


def median(runs: list[Run]) -> Run:
    return Run(statistics.median(run.seconds for run in runs), max(run.megabytes for run in runs))


def ours(command: str, *arguments: object, repeats: int = 3) -> Run:
    """The median, so that a first run which compiles kernels or reads a cold file does not count."""
    runs = []
    for _ in range(repeats):
        if OUT in arguments[1:]:
            OUT.unlink(missing_ok=True)
        runs.append(timed(Path(sys.executable).parent / command, *arguments))
    return median(runs)


def beside_copying(files: list[Path], command: str, *arguments: object, repeats: int = 5) -> tuple[Run, Run]:
    """Ours and a flushed copy, by turns, because a disk's speed drifts."""
    pairs = [(ours(command, *arguments, repeats=1), _copy(files)) for _ in range(repeats)]
    return median([run for run, _ in pairs]), Run(median([copy for _, copy in pairs]).seconds, 0)


def _copy(files: list[Path]) -> Run:
    folder = WORK / "copy"
    folder.mkdir()
    try:
        return timed("sh", "-c", 'cp --reflink=never "$@" "$0" && sync "$0"/*', folder, *files)
    finally:
        shutil.rmtree(folder)


# The peer maps its input, so only its private memory is counted.
def peer_convert(folder: Path, output: Path, *options: str) -> Run:
    script = CACHE / "llama.cpp/convert_hf_to_gguf.py"
    return timed(sys.executable, script, folder, "--outfile", output, *options, memory="RssAnon")


def peer_quantize(source: Path, output: Path, kind: str, *options: object) -> Run:
    return timed(peer_tool("llama-quantize"), *options, source, output, kind, THREADS, memory="RssAnon")


def peer_tool(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=CACHE / "tools/bin")
    return found or sys.exit(f"{name} is not on PATH. Install llama.cpp, for example from conda-forge.")


def row(work: str, *cells: object, met: bool | None = None) -> None:
    """`met` is None where there is no target."""
    verdict = "" if met is None else "met" if met else "MISSED"
    print("|", " | ".join(map(str, (work, *cells, verdict))), "|", flush=True)
    if verdict == "MISSED":
        missed.append(work)
