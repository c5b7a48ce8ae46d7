"""Choose the weight files of a folder, as transformers would, and list their tensors."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.storage.documents import Document, validated

from .folder import Folder, HeldFolder
from .names import mtp_names
from .pickles import read_pickle
from .raw import RawTensor
from .safetensors import parse_safetensors, read_safetensors

logger = logging.getLogger(__name__)

_STANDARD_NAMES = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<rest>\..+)")
# What trainers, PEFT and file managers leave beside the weights.
_NOT_WEIGHTS = re.compile(r"\.|~|adapter_|optimizer|scheduler|scaler|training_args|rng_state|trainer_|openvino_")
_MTP_FILE = re.compile(r"(.*[-_.])?mtp([-_.].*)?\.safetensors", re.IGNORECASE)
_UNFINISHED = re.compile(r".*\.(incomplete|part|partial|crdownload|download|aria2|tmp)")


class _Index(Document):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class _WeightFiles:
    names: list[str]  # some may be missing from the folder; of a tensor that is in several, the last one counts
    weight_map: dict[str, str] = field(default_factory=dict)  # the file of each tensor, if an index says


def read_tensors(folder: Folder, warnings: list[Diagnostic], named: str | None = None) -> list[RawTensor]:
    """The tensors of a model, from the headers of its weight files. `named` is a file that the config chooses.

    Raises one `Error` that lists every missing or damaged file.
    """
    if isinstance(folder, HeldFolder):
        return list(folder.tensors)
    files = _choose(folder, warnings, named)
    logger.info("Weight files of %s: %s", folder.label, ", ".join(files.names))
    present = [name for name in files.names if folder.has(name)]
    absent = [name for name in files.names if not folder.has(name)]
    problems = [_missing(folder, absent)] if absent else []
    if not folder.is_local:
        raise_all(folder.label, problems)  # before a download that could not help
    folder.prepare_weights(present)

    found: dict[str, RawTensor] = {}
    file_of: dict[str, str] = {}
    overruled = []
    for name in present:
        try:
            tensors = read_weight_file(folder, name)
        except Error as error:
            problems.append(str(error))
            continue
        for tensor in tensors:
            if tensor.name in found and tensor.name not in files.weight_map:
                problems.append(f"{tensor.name} is in both {file_of[tensor.name]} and {name}. Remove the stale file.")
            elif tensor.name in found and files.weight_map[tensor.name] == file_of[tensor.name]:
                overruled.append(tensor.name)
            found[tensor.name], file_of[tensor.name] = tensor, name
    if not found and not problems:
        problems.append(f"{some(files.names)} in {folder.label} holds no tensors. Export the model again.")
    raise_all(folder.label, problems)
    if overruled:
        first = overruled[0]
        text = (
            f"The index puts {some(overruled)} in {files.weight_map[first]}, but transformers reads the copy in "
            f"{file_of[first]}, so that is converted. Remove the copy that is stale."
        )
        warnings.append(note("stale-index", first, text))
    beside = [name for name in folder.names() if _is_mtp_file(name) and name not in files.names]
    if beside and not mtp_names(found):
        return [*found.values(), *_read_mtp_files(folder, beside, warnings)]
    return list(found.values())


def weight_file_names(folder: Folder) -> list[str]:
    """The files that `read_tensors` would read. No weight is downloaded. Raises `Error` if there is no one set."""
    return _choose(folder, [], None).names


def _is_mtp_file(name: str) -> bool:
    return bool(_MTP_FILE.fullmatch(name)) and not _NOT_WEIGHTS.match(name)


def _read_mtp_files(folder: Folder, names: list[str], warnings: list[Diagnostic]) -> list[RawTensor]:
    """The MTP tensors of files that no index lists. The model runs without them, so a fault is only a warning."""
    folder.prepare_weights(names)
    try:
        tensors = [tensor for name in names for tensor in read_weight_file(folder, name)]
    except Error as error:
        warnings.append(note("mtp-left-out", names[0], f"The MTP layers are left out: {error}"))
        return []
    wanted = mtp_names([tensor.name for tensor in tensors])
    tensors = [tensor for tensor in tensors if tensor.name in wanted]
    if len(tensors) > len(wanted):
        text = f"The MTP layers are left out, since {some(names)} hold the same ones. Keep only one."
        warnings.append(note("mtp-left-out", names[0], text))
        return []
    if not tensors:
        text = f"{some(names)} is left out: it has no tensor under the name of an MTP layer."
        warnings.append(note("mtp-left-out", names[0], text))
    return tensors


def read_weight_file(folder: Folder, name: str) -> list[RawTensor]:
    """The tensors of one safetensors or PyTorch file. Raises `Error` if it is damaged or unfinished."""
    if folder.has(f"{name}.aria2"):  # aria2 sizes a file first, so only its control file shows the holes
        raise Error(f"{name} in {folder.label} is an unfinished download: {name}.aria2 is beside it. Finish it.")
    file = folder.file(name)
    if not name.endswith(".safetensors"):
        return read_pickle(file)
    if file.is_remote:
        return parse_safetensors(file)
    return read_safetensors(file)


def _choose(folder: Folder, warnings: list[Diagnostic], named: str | None) -> _WeightFiles:
    """For each standard name, try the single file, its index, then its shards. Failing those, try any other name."""
    candidates = [_inside(named, "config.json").removesuffix(".index.json")] if named else _STANDARD_NAMES
    chosen: list[str] = []
    stale_index: str | None = None  # the first index that names no file that is there
    stale_names: list[str] = []
    for candidate in candidates:
        index = f"{candidate}.index.json"
        if folder.has(candidate):
            if folder.has(index) and (with_others := _indexed_with(folder, index, candidate)):
                return with_others
            chosen = [candidate]
            break
        if folder.has(index):
            indexed = _read_index(folder, index)
            if any(folder.has(name) for name in indexed.names):
                return indexed
            if stale_index is None:
                stale_index, stale_names = index, indexed.names
        later = candidates[candidates.index(candidate) + 1 :]
        if not stale_index and any(folder.has(name) or folder.has(f"{name}.index.json") for name in later):
            continue  # transformers does not see shards that have no index
        chosen = _shards(folder, stem=candidate.partition(".")[0], extension=candidate.rpartition(".")[2])
        if chosen:
            break
    if not chosen:
        chosen = _other_files(folder, has_index=stale_index is not None)

    if chosen:
        if stale_index:
            text = f"{stale_index} names files that are not there, so {some(chosen)} is read instead."
            warnings.append(note("stale-index", stale_index, text))
        return _WeightFiles(chosen)
    if stale_names:
        return _WeightFiles(stale_names)  # to be reported as missing
    raise Error(f"{folder.label} has no weights: {_missing(folder, ['model.safetensors or pytorch_model.bin'])}")


def _read_index(folder: Folder, index: str) -> _WeightFiles:
    weight_map = validated(_Index, folder.json(index), index).weight_map
    names = sorted(_inside(name, index) for name in set(weight_map.values()))
    return _WeightFiles(names, weight_map)


def _indexed_with(folder: Folder, index: str, single: str) -> _WeightFiles | None:
    """The files of an index that lists the `single` file among others, as far as they are there.

    Any other index beside a single file is left from an older export, and transformers does not read it either.
    """
    try:
        indexed = _read_index(folder, index)
    except Error:
        return None
    if single not in indexed.names:
        return None
    others = [name for name in indexed.names if name != single and folder.has(name)]
    return _WeightFiles([*others, single], indexed.weight_map)  # transformers reads only that one


def _inside(name: str, where: str) -> str:
    """Give `name` back, unless it leads out of the folder. `where` is the file that holds it."""
    path = PureWindowsPath(name)  # it knows both kinds of separator
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise Error(f"{where} points outside the model's folder, at '{name}'. Correct it, or download it again.")
    return name


def _shards(folder: Folder, stem: str | None, extension: str) -> list[str]:
    """Every name in the set of shards that the folder holds, present or not."""
    numbers_by_set: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in folder.names():
        match = _SHARD.fullmatch(name)
        if not match or _NOT_WEIGHTS.match(name) or match["rest"] != f".{extension}":
            continue
        if stem is None or match["stem"] == stem:
            numbers_by_set[match["stem"], match["total"]].append(match["number"])

    sets = [_shard_names(prefix, numbers, total, extension) for (prefix, total), numbers in numbers_by_set.items()]
    complete = [names for names in sets if names and all(folder.has(name) for name in names)]
    if len(complete) > 1:
        raise _ambiguous(folder, [names[0] for names in complete])
    if complete:
        return complete[0]
    return sets[0] if sets else []


def _shard_names(stem: str, numbers: list[str], total: str, extension: str) -> list[str]:
    """All the names of a set of shards, given the numbers of those that are there."""
    first, last = 1, int(total)
    # Some producers count from zero, and some of those give the last number as the total.
    if int(min(numbers)) == 0:
        first = 0
        if int(max(numbers)) != last:
            last -= 1
    digits = len(numbers[0])
    return [f"{stem}-{number:0{digits}}-of-{total}.{extension}" for number in range(first, last + 1)]


def _other_files(folder: Folder, *, has_index: bool) -> list[str]:
    """The folder's one set of weights, under whatever name."""
    for extension in ("safetensors", "bin", "pt", "pth"):
        if shards := _shards(folder, None, extension):
            return shards
        names = [name for name in folder.names() if name.endswith(f".{extension}") and not _NOT_WEIGHTS.match(name)]
        # Mistral's `consolidated` holds the same weights under its own names.
        preferred = [name for name in names if not name.startswith("consolidated")]
        if preferred or has_index:
            names = preferred
        names = [name for name in names if not _is_mtp_file(name)] or names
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
    verb = "is" if len(names) == 1 else "are"
    return f"{some(names, 50)} {verb} missing from {folder.label}. {remedy}"
