"""Which files belong to a model, so that no output replaces one, and a change to any of them shows."""

import contextlib
import re
from pathlib import Path, PurePosixPath
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.container.header import MAGIC
from gguf_tools.storage.digests import digests_of
from gguf_tools.storage.documents import parse_json, read_text
from gguf_tools.storage.inputs import InputFile
from gguf_tools.writing.resuming import file_versions

from .folder import Folder, LocalFolder

_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_LISTINGS = ("modules.json", "config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".npz")
_OTHER_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".jinja", ".md", ".py", ".yaml", ".yml")
_OTHER_NAMES = re.compile(r"tokenizer\.model\.v\w+|LICEN[CS]E|NOTICE")
_OUR_SUFFIXES = (".types.txt", ".prec-a4.txt")


def model_files(folder: Folder) -> list[Path]:
    """The files that were opened, and the model's others, whether or not this run needs them.

    They are looked for beside each config that was read, which covers an adapter's base and the Hub's cache too.
    """
    files = list(folder.opened)
    homes = {path.parent for path in folder.opened if path.name in _CONFIGS}
    if isinstance(folder, LocalFolder):
        homes.add(folder.path)
    for home in homes:
        files += filter(_belongs_to_a_model, [*home.glob("*"), *home.glob("*/*")])
    return files


def names_in(folder: LocalFolder) -> list[str]:
    """The sorted names of all the files that a conversion of this folder could read, for a digest before it runs."""
    subfolders = {"additional_chat_templates"}
    for listing in _LISTINGS:
        with contextlib.suppress(Error):  # the conversion reports it
            content = parse_json(read_text(InputFile.at(folder.path / listing)), listing)
            subfolders |= _folders_named(content)
    names = {name for subfolder in ("", *subfolders) for name in folder.names(subfolder)}
    return sorted(name for name in names if not name.startswith(".") and not name.endswith((".gguf", ".toml")))


def _folders_named(listing: Any) -> set[str]:
    """The folders inside the model's own that modules.json, an index or a config points into."""
    match listing:
        case list(modules):
            named = [f"{each.get('path')}/config.json" for each in modules if isinstance(each, dict)]
        case {"weight_map": dict(files)}:
            named = list(files.values())
        case {"transformers_weights": file}:
            named = [file]
        case _:
            named = []
    parents = {PurePosixPath(name).parent for name in named if isinstance(name, str) and "\0" not in name}
    return {str(parent) for parent in parents if not parent.is_absolute() and ".." not in parent.parts}


def versions_of(*folders: Folder) -> dict[str, str]:
    """What tells these sources from any others: the digest of each file that was read, and any commit on the Hub.

    A streamed file has its ETag. On the Hub that is the digest too, so a download can go on from a streamed run.
    """
    versions: dict[str, str] = {}
    on_disk = dict.fromkeys(path for folder in folders for path in folder.opened)
    for side in (side for folder in folders for side in folder.sides):
        if side.commit:
            cached = {path: name for path in on_disk if (name := path.as_posix().partition(f"/{side.commit}/")[2])}
            contents = {cached[path]: digest for path, digest in digests_of(cached).items()} | side.streamed
            versions |= {side.label: side.commit} | {f"{side.label}/{name}": it for name, it in contents.items()}
            on_disk = {path: None for path in on_disk if path not in cached}
    return versions | file_versions(on_disk)


def _belongs_to_a_model(path: Path) -> bool:
    if path.suffix == ".bin":  # people name GGUF files so too
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(len(MAGIC)) != MAGIC
    if _OTHER_NAMES.fullmatch(path.name):
        return True
    return path.name.endswith(_WEIGHT_SUFFIXES + _OTHER_SUFFIXES) and not path.name.endswith(_OUR_SUFFIXES)
