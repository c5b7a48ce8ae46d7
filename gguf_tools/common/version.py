"""Which converter this is."""

import hashlib
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

# Raise it when the same inputs give other bytes in any output, or when the work that --resume saves gets another
# layout. Published files are then built again. tests/convert/test_known_bytes.py holds it, and says what it cannot.
OUTPUT_VERSION = 8
_PLUGIN_GROUPS = ("hf2gguf.families", "gguf_tools.architectures")


def tool_version() -> str:
    """The package's version with the output version, since installs from a git branch share the first."""
    return f"{version('hf2gguf')}+output.{OUTPUT_VERSION}"


def converter_version(*, weights_only: bool = False) -> str:
    """The version of all code that decides the bytes of a file, or only those of its tensors.

    The gguf package derives the general.* keys from a model's card. Another torch changes calibrated bytes no more
    than another device does, so it does not count.
    """
    libraries = [] if weights_only else [f"gguf {version('gguf')}"]
    return ", ".join([f"output version {OUTPUT_VERSION}", *libraries, *_plugins()])


def _plugins() -> list[str]:
    """No test of ours holds their bytes, so any edit of their code counts."""
    packages = {entry.module.partition(".")[0] for group in _PLUGIN_GROUPS for entry in entry_points(group=group)}
    return [f"{package} {_code_digest(package)}" for package in sorted(packages)]


@cache
def build() -> str:
    """The version and a digest of our code. A cluster's workers unpickle our classes, so they need the very same."""
    return f"{version('hf2gguf')}+{_code_digest('gguf_tools', 'hf2gguf')}"


def _code_digest(*packages: str) -> str:
    digest = hashlib.sha256()
    for spec in filter(None, map(find_spec, packages)):
        folders = map(Path, spec.submodule_search_locations or ())
        paths = [path for folder in folders for pattern in ("*.py", "*.json") for path in folder.rglob(pattern)]
        # The order and the line ends are made the same on every system.
        for path in filter(Path.is_file, sorted(paths, key=Path.as_posix) or [Path(spec.origin or "")]):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]
