"""Time whole processes, and watch their memory. Linux only: memory is read from /proc."""

import contextlib
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from gguf_tools.workers.threads import usable_cores

CACHE = Path(__file__).parents[1] / ".cache"
WORK = CACHE / "bench"
OUT = WORK / "out.gguf"
THREADS = usable_cores()
MEMORY_LIMIT_MB = 500
PAUSE = 3  # seconds. Just after a file is removed, the next gets its pages, which a virtual machine need not map again.
_DIRECT_COPY = 'for f; do dd if="$f" of="$0/${f##*/}" bs=8M oflag=direct || exit; done'
_COPIES = ('cp --reflink=never "$@" "$0"', _DIRECT_COPY)
_ONE_PIPE = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
missed: list[str] = []


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    cpu_seconds: float = 0  # in user code and in the kernel
    user_seconds: float = 0

    def __str__(self) -> str:
        times = f"{self.seconds:.2f} s ({self.cpu_seconds:.1f} s of CPU)"
        return times + (f", {self.megabytes:.0f} MB" if self.megabytes else "")


def installed(command: str) -> Path:
    return Path(sys.executable).parent / command


def children_seconds() -> float:
    return os.times().children_user + os.times().children_system


def cpu() -> str:
    """A virtual machine may give many generations one name. On Arm there is none."""
    text = Path("/proc/cpuinfo").read_text()
    fields = dict.fromkeys(re.findall(r"(?m)^(model name|cpu family|model|CPU part)\s*: (.*)", text))
    vectors = [name for name in ("avx2", "avx512f") if f" {name} " in text]
    return ", ".join([*(f"{key} {value}" for key, value in fields), *vectors, f"{THREADS} cores"])


def timed(*command: object, memory: str = "VmHWM") -> Run:
    os.sync()  # so that no run pays for the writes of the one before
    peak, cpu_before = 0, os.times()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(OSError):
                found = re.search(rf"{memory}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, int(found[1]) if found else 0)
            time.sleep(max(0.01, (time.perf_counter() - started) / 1000))  # looking takes CPU time from a long run
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise ChildProcessError(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    user, system = (now - before for now, before in zip(os.times()[2:4], cpu_before[2:4], strict=True))
    return Run(seconds, peak * 1024 / 1e6, user + system, user)


def seconds_until(word: str, command: str, *arguments: object, repeats: int = 7) -> float:
    """The median time until a command prints a line that begins with `word`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        with subprocess.Popen([installed(command), *map(str, arguments)], **_ONE_PIPE) as process:
            assert process.stdout
            next(line for line in process.stdout if line.startswith(word))
            times.append(time.perf_counter() - started)
            process.communicate()
    return statistics.median(times)


def median(runs: list[Run]) -> Run:
    """Of each figure by itself. A first run that compiles kernels takes more time and more memory."""
    return Run(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def ours(command: str, *arguments: object, repeats: int = 3, out: Path = OUT, pause: float = 0) -> Run:
    """The median, so that a first run which compiles kernels or reads a cold file does not count."""
    runs = []
    for _ in range(repeats):
        if out in arguments[1:]:
            out.unlink(missing_ok=True)
            out.with_suffix(".types.txt").unlink(missing_ok=True)  # without its model it counts as a user's file
        time.sleep(pause)
        runs.append(timed(installed(command), *arguments))
    return median(runs)


def beside_copying(
    files: list[Path], command: str, *arguments: object, repeats: int = 5, out: Path = OUT
) -> tuple[Run, Run]:
    """Ours and the faster of a buffered and a direct copy, both flushed. By turns, since a disk's speed drifts."""
    turns = [
        [ours(command, *arguments, repeats=1, out=out, pause=PAUSE), *(_copy(it, files, out.parent) for it in _COPIES)]
        for _ in range(repeats)
    ]
    run, *copies = (median(list(runs)) for runs in zip(*turns, strict=True))
    return run, replace(min(copies, key=lambda copy: copy.seconds), megabytes=0)


def _copy(script: str, files: list[Path], within: Path) -> Run:
    folder = within / "copy"
    folder.mkdir()
    time.sleep(PAUSE)
    try:
        return timed("sh", "-c", f'{script} && sync "$0"/*', folder, *files)
    except ChildProcessError:
        if script != _DIRECT_COPY:
            raise
        return Run(math.inf, 0)  # the file system has no O_DIRECT
    finally:
        shutil.rmtree(folder)


# llama.cpp maps its input, so only its private memory is counted.
def convert_hf_to_gguf(folder: Path, output: Path, *options: str) -> Run:
    script = CACHE / "llama.cpp/convert_hf_to_gguf.py"
    return timed(sys.executable, script, folder, "--outfile", output, *options, memory="RssAnon")


def llama_quantize(source: Path, output: Path, kind: str, *options: object) -> Run:
    """With the time to flush its file, which ours includes too."""
    output.unlink(missing_ok=True)
    run = timed(llama_cpp_tool("llama-quantize"), *options, source, output, kind, THREADS, memory="RssAnon")
    started = time.perf_counter()
    with output.open("rb") as file:
        os.fsync(file.fileno())
    return replace(run, seconds=run.seconds + time.perf_counter() - started)


def llama_cpp_tool(name: str) -> str:
    """From the native build. Packaged ones leave out this CPU's instructions, which would flatter us."""
    found = shutil.which(name, path=CACHE / "native/bin")
    return found or sys.exit(f"{name} is not built. Run the benchmarks with `make bench`.")


def chosen(choices: Collection[str], parts: Collection[str]) -> list[str]:
    """The choices that the parts in GROUP:PART,PART name, or all if they name none."""
    return [choice for choice in choices if choice in parts] or list(choices)


def row(work: str, *cells: object, met: bool | None = None) -> None:
    """`met` is None where there is no target."""
    verdict = "" if met is None else "met" if met else "MISSED"
    print("|", " | ".join(map(str, (work, *cells, verdict))), "|", flush=True)
    if verdict == "MISSED":
        missed.append(work)
