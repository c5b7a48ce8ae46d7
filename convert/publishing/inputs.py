"""Pin what a model is built from, so that a change to any of it shows."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.common.version import build

from ..checkpoint.folder import Folder, LocalFolder
from ..checkpoint.opening import open_folder
from ..lora.folder import AdapterFolder, with_base
from .manifest import Origin, sha256_of
from .recipe import Entry

HUB_FILE_LIMIT = 500 * 10**9
_FILES = ("imatrix", "calibrate", "tensor_type_file")
_SHAPING = {"mix", "requantize", "fp8_as_q8", "chunks", "tensor_types", "output_tensor_type", "token_embedding_type"}


@dataclass(frozen=True)
class Inputs:
    name: str
    source: str  # as `convert` takes it
    origin: Origin
    base: Origin | None
    reading: dict[str, Any]  # the options that say how to open the source
    converting: dict[str, Any]
    recorded: dict[str, Any]  # for the manifest, with no local path

    def fingerprint(self, kind: str) -> str:
        origins = [each and each.model_dump() for each in (self.origin, self.base)]
        return hashlib.sha256(json.dumps([self.name, origins, self.recorded, kind, build()]).encode()).hexdigest()


def pin(entry: Entry, home: Path, *, remote: bool) -> Inputs:
    """`home` is the recipe's folder."""
    source, base = (
        name and (str(home / name) if (home / name).is_dir() else name) for name in (entry.source, entry.base)
    )
    assert source
    given = open_folder(source, entry.revision)
    folder = with_base(given, base)
    files = {key: home / name for key in _FILES if (name := getattr(entry, key))}
    shaping = entry.model_dump(include=_SHAPING, exclude_defaults=True)
    split = {"split_max_size": entry.split_max_size} if entry.split_max_size else {}
    return Inputs(
        entry.name,
        source,
        _origin(given),
        _origin(folder.base) if isinstance(folder, AdapterFolder) else None,
        {"revision": given.commit, "base": base, "remote": remote or entry.remote},
        {"model_name": entry.name, "split_max_size": HUB_FILE_LIMIT} | shaping | split | files,
        shaping | split | {key: f"sha256:{sha256_of(path)}" for key, path in files.items()},
    )


def _origin(folder: Folder) -> Origin:
    if folder.commit:
        return Origin(name=folder.model_id, is_on_hub=True, revision=folder.commit)
    assert isinstance(folder, LocalFolder)
    # By content, since a fresh checkout has other times. Of the subfolders, only these two kinds are ever read.
    inner = [
        name
        for path in folder.path.glob("*")
        if path.name.endswith(("_Pooling", "_chat_templates"))
        for name in folder.names(path.name)
    ]
    names = [
        name
        for name in sorted([*folder.names(), *inner])
        if not name.startswith(".") and not name.endswith((".gguf", ".toml"))
    ]
    listing = json.dumps([(name, sha256_of(folder.path / name)) for name in names])
    return Origin(name=folder.model_id, is_on_hub=False, revision=hashlib.sha256(listing.encode()).hexdigest())
