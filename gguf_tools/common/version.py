"""Which converter this is."""

import hashlib
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path


@cache
def build() -> str:
    """The version, and a digest of the code, since installs from a git branch share one version number."""
    digest = hashlib.sha256()
    for package in ("gguf_tools", "hf2gguf"):
        root = Path(str(files(package)))
        paths = [*root.rglob("*.py"), *root.rglob("*.json")]
        # The order and the line ends are made the same on every system.
        for name in sorted(path.relative_to(root).as_posix() for path in paths):
            digest.update((root / name).read_bytes().replace(b"\r\n", b"\n"))
    return f"{version('hf2gguf')}+{digest.hexdigest()[:12]}"
