"""Pin what a model is built from, so that a change to any of it shows."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.common.version import build
from gguf_tools.options.values import GENERATED, input_file

from ..checkpoint.folder import Folder, LocalFolder
from ..checkpoint.members import model_files
from ..checkpoint.opening import open_folder
from ..lora.folder import AdapterFolder, with_base
from .manifest import Origin, sha256_of
from .recipe import RECIPE_OPTIONS, AdapterEntry, Entry, read_recipe

DEFAULT_SPLIT_SIZE = 199 * 10**9  # the Hub recommends files of less than 200 GB


@dataclass(frozen=True)
class PinnedAdapter:
    """An adapter that is published beside the model, at one revision."""

    source: str
    origin: Origin
    reading: dict[str, Any]  # the options that open it, with the model as its base


@dataclass(frozen=True)
class Inputs:
    """A recipe's entry with its source, and any base, at one revision."""

    name: str
    source: str  # as `convert` takes it
    origin: Origin
    base: Origin | None
    reading: dict[str, Any]  # the options that say how to open the source
    converting: dict[str, Any]
    recorded: dict[str, Any]  # for the manifest, with no local path
    adapters: dict[str, PinnedAdapter]  # by the recipe's names

    def fingerprint(self, kind: str, adapter: AdapterEntry | None = None) -> str:
        """A digest of all that the file of this type depends on."""
        origins = [self.origin.model_dump(), self.base.model_dump() if self.base else None]
        if adapter:
            origins.append(self.adapters[adapter.name].origin.model_dump())
        return hashlib.sha256(json.dumps([self.name, origins, self.recorded, kind, build()]).encode()).hexdigest()


def pin(entry: Entry, home: Path, *, remote: bool) -> Inputs:
    """Open the source, and take the digest of each input. `home` is the recipe's folder.

    Raises `Error` if the source or a file that the entry names cannot be opened.
    """
    options = {name: value for name, value in entry.conversion_options().items() if value}
    if entry.mtp:
        options["no_mtp"] = True
    file_keys = [declaration.name for declaration in RECIPE_OPTIONS if declaration.parse is input_file]
    files = {key: home / options[key] for key in file_keys if key in options}
    if files.get("calibrate") == home / GENERATED and not files["calibrate"].is_file():
        del files["calibrate"]  # the model generates the text
    digests = {key: f"sha256:{sha256_of(path)}" for key, path in files.items()}  # before anything is downloaded

    source = _folder_or_id(entry.source, home)
    base = _folder_or_id(entry.base, home) if entry.base else None
    given = open_folder(source, entry.revision)
    folder = with_base(given, base)
    base_folder = folder.base if isinstance(folder, AdapterFolder) else None
    # gguf-verify must open the source as the conversion does.
    opening: dict[str, Any] = {key: options[key] for key in ("architecture", "mistral_format") if key in options}
    others = {key: value for key, value in options.items() if key not in opening}
    if entry.adapter and base_folder:
        raise Error(f"{entry.source} is itself an adapter, so no other is published for it. Make its base the source.")
    as_base = {"base": source, "base_revision": given.commit, "architecture": opening.get("architecture")}
    return Inputs(
        name=entry.name,
        source=source,
        origin=_origin(given),
        base=_origin(base_folder) if base_folder else None,
        reading={
            "revision": given.commit,
            "base": base,
            "base_revision": base_folder.commit if base_folder else None,
            "remote": remote or entry.remote,
            **opening,
        },
        converting={"model_name": entry.name, "split_max_size": DEFAULT_SPLIT_SIZE} | others | files,
        recorded=options | digests,
        adapters={adapter.name: _pin_adapter(adapter, home, as_base) for adapter in entry.adapter},
    )


def _pin_adapter(adapter: AdapterEntry, home: Path, as_base: dict[str, Any]) -> PinnedAdapter:
    source = _folder_or_id(adapter.source, home)
    folder = open_folder(source, adapter.revision)
    return PinnedAdapter(source, _origin(folder), as_base | {"revision": folder.commit})


def _folder_or_id(name: str, home: Path) -> str:
    return str(home / name) if (home / name).is_dir() else name


def _origin(folder: Folder) -> Origin:
    if folder.commit:
        return Origin(name=folder.model_id, is_on_hub=True, revision=folder.commit)
    assert isinstance(folder, LocalFolder)
    # By content, since a fresh checkout has other times.
    listing = json.dumps([(name, sha256_of(folder.path / name)) for name in _files_that_count(folder)])
    return Origin(name=folder.model_id, is_on_hub=False, revision=hashlib.sha256(listing.encode()).hexdigest())


def _files_that_count(folder: LocalFolder) -> list[str]:
    names = folder.names()
    for path in folder.path.iterdir():
        if path.name.endswith(("_Pooling", "_chat_templates")):  # no other subfolder is ever read
            names += folder.names(path.name)
    return sorted(name for name in names if not name.startswith(".") and not name.endswith((".gguf", ".toml")))


def is_input_of(recipe: Path, path: Path) -> bool:
    """Whether a file is the recipe, one that it names, or one that belongs to a model in a folder that it names."""
    inputs = [recipe]
    for entry in read_recipe(recipe).model:
        options = entry.conversion_options()
        file_keys = [each.name for each in RECIPE_OPTIONS if each.parse is input_file and options.get(each.name)]
        inputs += [recipe.parent / options[key] for key in file_keys]
        for name in (entry.source, entry.base, *(adapter.source for adapter in entry.adapter)):
            if name and (recipe.parent / name).is_dir():
                inputs += model_files(LocalFolder(recipe.parent / name))
    return path.exists() and any(each.exists() and path.samefile(each) for each in inputs)
