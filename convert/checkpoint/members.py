"""Which files on disk belong to a model, so that no output replaces one."""

import contextlib
from pathlib import Path

from gguf_tools.container.header import MAGIC
from gguf_tools.writing.resuming import file_versions

from .folder import Folder, LocalFolder

_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".npz")
_OTHER_SUFFIXES = (".json", ".model", ".tiktoken", ".txt", ".jinja", ".md", ".py", ".yaml", ".yml")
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


def versions_of(folder: Folder) -> dict[str, str]:
    """What tells this source from any other: a commit on the Hub, or the state of each file on disk that was read."""
    if isinstance(folder, LocalFolder):
        return file_versions(path for path in folder.opened if path.is_relative_to(folder.path))
    versions = {folder.label: folder.commit} if folder.commit else {}
    for side in folder.sides:
        versions |= versions_of(side)
    return versions


def _belongs_to_a_model(path: Path) -> bool:
    if path.suffix == ".bin":  # people name GGUF files so too
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(len(MAGIC)) != MAGIC
    return path.name.endswith(_WEIGHT_SUFFIXES + _OTHER_SUFFIXES) and not path.name.endswith(_OUR_SUFFIXES)
