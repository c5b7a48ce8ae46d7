"""Compile with numba's defaults, whatever the user or the program around us has told it.

Its settings belong to the whole process, and are often made for another project. They could stop it from compiling,
print on stdout, or put slow code or another CPU's into the cache. Where there are any, a new process compiles.
Several kernels take several processes too, since numba holds the GIL.
"""

import contextlib
import gc
import importlib
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...common.errors import Error
from .cache import FOLDER_VARIABLE, MachineCode, lesser_cpu
from .marks import Variant

_PREFIXES = ("NUMBA_", "LLVMLITE_")
_SETTINGS_FILE = ".numba_config.yaml"  # in the working folder
_MOST_PROCESSES = 4  # each takes 200 MB
_defaults: dict[str, Any] = {}  # numba's settings, if we were the ones to import it


def machine_codes_of(variants: Sequence[Variant], processes: int) -> dict[Variant, MachineCode]:
    """Compile in at most so many processes. Raises `Error` if a new one is needed, and fails."""
    queue, first = deque(variants), _compiled_apart if _has_other_settings() else _compiled_here
    with ThreadPoolExecutor(processes) as threads:
        others = range(min(processes, len(variants), _MOST_PROCESSES) - 1)
        shares = [threads.submit(_compiled_apart, _taken_from(queue)) for _ in others]
        try:
            codes = first(_taken_from(queue))
        finally:
            queue.clear()
        for share in shares:
            with contextlib.suppress(Error):
                codes |= share.result()
    lost = [variant for variant in variants if variant not in codes]
    return codes | first(iter(lost)) if lost else codes


def _taken_from(queue: deque[Variant]) -> Iterator[Variant]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


def _compiled_here(variants: Iterator[Variant]) -> dict[Variant, MachineCode]:
    from .compiler import compile_kernel

    _defaults.update(_settings())
    return {variant: compile_kernel(variant.function, variant.signature) for variant in variants}


def _has_other_settings() -> bool:
    if any(name.startswith(_PREFIXES) and name != FOLDER_VARIABLE for name in os.environ):
        return True
    return os.path.lexists(_SETTINGS_FILE) or ("numba" in sys.modules and _settings() != _defaults)


def _settings() -> dict[str, Any]:
    config = vars(importlib.import_module("numba.core.config"))
    return {name: value for name, value in config.items() if name.isupper() and name != "CACHE_DIR"}


def _compiled_apart(variants: Iterator[Variant]) -> dict[Variant, MachineCode]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if cpu := lesser_cpu():
        variables |= {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    command, here, codes = [sys.executable, "-P", "-m", __name__], Path(__file__).parent, {}
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    log = b""
    try:
        with subprocess.Popen(command, env=variables, cwd=here, **pipes) as process:
            assert process.stdin and process.stdout
            try:
                for variant in variants:
                    pickle.dump((variant.find, variant.signature), process.stdin)
                    process.stdin.flush()
                    codes[variant] = MachineCode(*pickle.load(process.stdout))
            finally:
                _, log = process.communicate()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        cause = log.decode(errors="replace").strip().rpartition("\n")[2] or error
        raise Error(
            f"A new process failed to compile a kernel with numba's defaults: {cause!s:.300}. "
            f"Run once with no NUMBA_ variable and no {_SETTINGS_FILE}; later runs reuse the kernels."
        ) from error
    return codes


if __name__ == "__main__":
    gc.disable()  # numba makes very many objects, and this process is short-lived
    from .compiler import compile_kernel

    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        find_kernel, wanted = pickle.load(sys.stdin.buffer)
        pickle.dump(tuple(compile_kernel(find_kernel().__wrapped__, wanted)), sys.stdout.buffer)
        sys.stdout.flush()
    os._exit(0)  # sooner than freeing those objects
