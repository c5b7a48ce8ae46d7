"""Compile with numba's defaults, whatever the user or the program around us has told it.

Its settings belong to the whole process, and are often made for another project. They could stop it from compiling,
print on stdout, or put slow code or another CPU's into the cache. Where there are any, a new process compiles.
"""

import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...common.errors import Error
from .cache import FOLDER_VARIABLE, MachineCode, is_for_any_cpu
from .marks import Signature

_PREFIXES = ("NUMBA_", "LLVMLITE_")
_SETTINGS_FILE = ".numba_config.yaml"  # in the working folder
_defaults: dict[str, Any] = {}  # numba's settings, if we were the ones to import it


def machine_code_of(function: Callable[..., Any], find: Callable[[], Any], signature: Signature) -> MachineCode:
    """Compile a kernel for these types of argument. `find` gives the kernel in another process.

    Raises `Error` if one is needed, and fails.
    """
    if _has_other_settings():
        return _compiled_apart(find, signature)
    from .compiler import compile_kernel

    _defaults.update(_settings())
    return compile_kernel(function, signature)


def _has_other_settings() -> bool:
    if any(name.startswith(_PREFIXES) and name != FOLDER_VARIABLE for name in os.environ):
        return True
    return os.path.lexists(_SETTINGS_FILE) or ("numba" in sys.modules and _settings() != _defaults)


def _settings() -> dict[str, Any]:
    config = vars(importlib.import_module("numba.core.config"))
    return {name: value for name, value in config.items() if name.isupper() and name != "CACHE_DIR"}


def _compiled_apart(find: Callable[[], Any], signature: Signature) -> MachineCode:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if is_for_any_cpu():
        variables["NUMBA_CPU_NAME"] = "generic"
    request = pickle.dumps((find, signature))
    command, here = [sys.executable, "-P", "-m", __name__], Path(__file__).parent
    try:
        done = subprocess.run(command, input=request, env=variables, cwd=here, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log = b"" if isinstance(error, OSError) else error.stderr
        cause = log.decode(errors="replace").strip().rpartition("\n")[2] or error
        raise Error(
            f"A new process failed to compile a kernel with numba's defaults: {cause!s:.300}. "
            f"Run once with no NUMBA_ variable and no {_SETTINGS_FILE}; later runs reuse the kernels."
        ) from error
    return MachineCode(*pickle.loads(done.stdout))


if __name__ == "__main__":
    from .compiler import compile_kernel

    find_kernel, wanted = pickle.load(sys.stdin.buffer)
    pickle.dump(tuple(compile_kernel(find_kernel().__wrapped__, wanted)), sys.stdout.buffer)
