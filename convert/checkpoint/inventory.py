"""Choose the weight files of a folder, as transformers would, and list their tensors."""

import re
from collections import defaultdict
from pathlib import PureWindowsPath

from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.storage.documents import Document, validated

from .folder import Folder
from .pickles import read_pickle
from .raw import RawTensor
from .safetensors import read_safetensors

_STANDARD_NAMES = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<rest>\..+)")
# What trainers, PEFT and file managers leave beside the weights.
_NOT_WEIGHTS = re.compile(r"\.|~|adapter_|optimizer|scheduler|scaler|training_args|rng_state|trainer_|openvino_")
_UNFINISHED = re.compile(r".*\.(incomplete|part|partial|crdownload|download|aria2|tmp)")


class _Index(Document):
    weight_map: dict[str, str]


def read_tensors(folder: Folder, warnings: list[str], named: str | None = None) -> list[RawTensor]:
    """`named` is a file that the config chooses."""
    names, places = _choose(folder, warnings, named)
    problems = [_missing(folder, absent)] if (absent := [name for name in names if not folder.has(name)]) else []
    if absent and not folder.is_local:
        raise_all(folder.label, problems)
    present = [name for name in names if folder.has(name)]
    folder.prepare_weights(present)
    found: dict[str, tuple[str, RawTensor]] = {}
    for name in present:
        try:
            tensors = read_weight_file(folder, name)
        except Error as error:
            problems.append(str(error))
            continue
        for tensor in tensors:
            if tensor.name not in found or places.get(tensor.name) == name:
                found[tensor.name] = name, tensor
            elif tensor.name not in places:
                problems.append(f"{tensor.name} is in both {found[tensor.name][0]} and {name}. Remove the stale file.")
    if not found and not problems:
        problems.append(f"{some(names)} in {folder.label} holds no tensors. Export the model again.")
    raise_all(folder.label, problems)
    return [tensor for _, tensor in found.values()]


def read_weight_file(folder: Folder, name: str) -> list[RawTensor]:
    if folder.has(f"{name}.aria2"):  # aria2 sizes a file first, so only its control file shows the holes
        raise Error(f"{name} in {folder.label} is an unfinished download: {name}.aria2 is beside it. Finish it.")
    return (read_safetensors if name.endswith(".safetensors") else read_pickle)(folder.file(name))


def _choose(folder: Folder, warnings: list[str], named: str | None) -> tuple[list[str], dict[str, str]]:
    """The files to read, and the file that an index gives for each tensor."""
    stale: tuple[str, list[str]] | None = None
    for standard in [_inside(named, "config.json").removesuffix(".index.json")] if named else _STANDARD_NAMES:
        index = f"{standard}.index.json"
        chosen = [standard] if folder.has(standard) else []
        if not chosen and folder.has(index):
            places = validated(_Index, folder.json(index), index).weight_map
            shards = sorted({_inside(name, index) for name in set(places.values())})
            if any(map(folder.has, shards)):
                return shards, places
            stale = stale or (index, shards)
        if chosen := chosen or _shards(folder, standard.partition(".")[0], standard.rpartition(".")[2]):
            break
    chosen = chosen or _other_files(folder, has_index=stale is not None)
    if stale and chosen:
        warnings.append(f"{stale[0]} names files that are not there, so {some(chosen)} is read instead.")
    if not chosen and not (stale and stale[1]):
        raise Error(f"{folder.label} has no weights: {_missing(folder, ['model.safetensors or pytorch_model.bin'])}")
    return chosen or (stale[1] if stale else []), {}


def _inside(name: str, where: str) -> str:
    path = PureWindowsPath(name)  # it knows both kinds of separator
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise Error(f"{where} points outside the model's folder, at '{name}'. Correct it, or download it again.")
    return name


def _shards(folder: Folder, stem: str | None, extension: str) -> list[str]:
    """Every name in the set of shards that the folder holds, present or not."""
    sets: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name in folder.names():
        match = _SHARD.fullmatch(name)
        if (
            match
            and match["rest"] == f".{extension}"
            and stem in (None, match["stem"])
            and not _NOT_WEIGHTS.match(name)
        ):
            sets[match["stem"], match["total"], match["rest"]].append(match["number"])
    full = {}
    for (prefix, total, rest), numbers in sets.items():
        # Some producers count from zero, and some of those give the last number as the total.
        first = 0 if int(min(numbers)) == 0 else 1
        last = int(total) if first or int(max(numbers)) == int(total) else int(total) - 1
        names = [f"{prefix}-{number:0{len(numbers[0])}}-of-{total}{rest}" for number in range(first, last + 1)]
        full[prefix, total] = names
    complete = [names for names in full.values() if names and all(map(folder.has, names))]
    if len(complete) > 1:
        raise _ambiguous(folder, [names[0] for names in complete])
    return (complete or list(full.values()) or [[]])[0]


def _other_files(folder: Folder, *, has_index: bool) -> list[str]:
    for extension in ("safetensors", "bin", "pt", "pth"):
        if shards := _shards(folder, None, extension):
            return shards
        names = [name for name in folder.names() if name.endswith(f".{extension}") and not _NOT_WEIGHTS.match(name)]
        # Mistral's `consolidated` holds the same weights under its own names.
        names = [name for name in names if not name.startswith("consolidated")] or ([] if has_index else names)
        if len(names) > 1:
            raise _ambiguous(folder, names)
        if names:
            return names
    return []


def _ambiguous(folder: Folder, names: list[str]) -> Error:
    return Error(f"{folder.label} has several sets of weights ({some(names)}) and no index. Move the others away.")


def _missing(folder: Folder, names: list[str]) -> str:
    unfinished = [name for name in folder.names() if _UNFINISHED.fullmatch(name)]
    remedy = f"Finish the download of {some(unfinished)}." if unfinished else "Download or copy the whole model."
    return f"{some(names, 50)} {'is' if len(names) == 1 else 'are'} missing from {folder.label}. {remedy}"
