"""Results that take long, kept in small files and reused for as long as their inputs stay the same."""

import hashlib
import json
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.measure import CACHE, THREADS, WORK

_ROOT = CACHE.parent
_RESULTS = WORK / "results"


@dataclass(frozen=True)
class Stored:
    inputs: dict[str, Any]
    figures: dict[str, Any]
    made: str  # when, and at which commit
    is_reused: bool = True


def digest(*parts: object) -> str:
    """A path counts by its content."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part.read_bytes() if isinstance(part, Path) else repr(part).encode()).digest())
    return whole.hexdigest()[:16]


def product_digest() -> str:
    """Of the two packages as they lie on disk, with their data and any uncommitted change."""
    paths = sorted(path for package in ("convert", "gguf_tools") for path in (_ROOT / package).rglob("*"))
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    return digest([str(path.relative_to(_ROOT)) for path in files], *files)


def load(name: str) -> Stored | None:
    """The last result of this name, whatever its inputs."""
    path = _RESULTS / f"{name}.json"
    return Stored(**json.loads(path.read_text())) if path.exists() else None


def stored(name: str, inputs: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> Stored:
    """What `measure` gives, or gave before for these inputs on a machine like this one."""
    inputs = inputs | _machine()
    if (before := load(name)) and before.inputs == inputs:
        return before
    made = f"{time.strftime('%Y-%m-%d %H:%M')} at {_commit()}"
    result = {"inputs": inputs, "made": made, "figures": measure()}
    _RESULTS.mkdir(exist_ok=True)
    (partial := _RESULTS / f"{name}.partial").write_text(json.dumps(result))
    partial.replace(_RESULTS / f"{name}.json")
    return Stored(**result, is_reused=False)


def forget(name: str) -> None:
    (_RESULTS / f"{name}.json").unlink(missing_ok=True)


def _machine() -> dict[str, Any]:
    # A virtual machine may give many generations of CPU one name. On Arm there is no name.
    fields = re.findall(r"(?m)^(?:model name|cpu family|model|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"cpu": list(dict.fromkeys(fields)), "threads": THREADS, "llama.cpp": version("llama-cpp-python")}


def _commit() -> str:
    done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=_ROOT, capture_output=True, text=True)
    return done.stdout.strip() or "an unknown commit"
