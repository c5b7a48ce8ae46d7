"""Machine code: keep it on disk, and load it. No fault of the files costs more than a recompile."""

import contextlib
import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs
from llvmlite import binding as llvm

from ...common.errors import Error
from ...storage.outputs import write_bytes

FOLDER_VARIABLE = "NUMBA_CACHE_DIR"
_CHECKSUM_BYTES = 32
_LEVELS = {"generic": (), "x86-64-v3": ("avx2", "bmi2", "f16c", "fma", "lzcnt", "movbe")}
_ENGINES: list[Any] = []  # an engine frees its code when it is collected


class MachineCode(NamedTuple):
    """An object file, and the name of its function."""

    symbol: str
    object_file: bytes

    def address(self) -> int:
        """Load the code into this process, for good."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(self.object_file))
        engine.finalize_object()
        _ENGINES.append(engine)
        return int(engine.get_function_address(self.symbol))


def load(name: str) -> MachineCode | None:
    """The code that was saved under this name for this CPU and these sources; None if there is no sound one."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(path, payload):  # damaged code would crash, or give wrong bytes
                symbol, _, object_file = payload.partition(b"\n")
                return MachineCode(symbol.decode(), object_file)
    return None


def save(name: str, code: MachineCode) -> None:
    """Keep code in the first folder that can be written, if there is one."""
    payload = code.symbol.encode() + b"\n" + code.object_file
    for path in _paths(name):
        with contextlib.suppress(Error):
            write_bytes(path, _checksum(path, payload), payload)
            return


def lesser_cpu() -> str | None:
    """The level of features that the user limits the code to. Code for any other named CPU might not run here."""
    name = os.environ.get("NUMBA_CPU_NAME", "").lower()
    runs_here = name in _LEVELS and all(map(llvm.get_host_cpu_features().get, _LEVELS[name]))
    return name if runs_here else None


def has_avx512() -> bool:
    """Whether kernels are compiled for it."""
    return not lesser_cpu() and bool(llvm.get_host_cpu_features().get("avx512f"))


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _paths(name: str) -> list[Path]:
    """Where numba would keep it: in the folder that its variable names, or beside the sources, or in the user's."""
    file_name = hashlib.sha256(_circumstances() + repr([name, lesser_cpu()]).encode()).hexdigest()[:32] + ".kernel"
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return [Path(chosen, file_name)]
    return [Path(__file__).parent / "__pycache__" / file_name, platformdirs.user_cache_path("hf2gguf") / file_name]


@cache
def _circumstances() -> bytes:
    """All that the code depends on: the sources of every kernel and helper, the compiler, and the CPU."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    cpu = [llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()]
    return hashlib.sha256(b"".join(sources) + repr([llvmlite.__version__, cpu]).encode()).digest()
