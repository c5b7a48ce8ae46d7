"""The options that converting and requantizing share, and the reading of those that are given as text."""

import os
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

from .common.errors import Error
from .container.values import Kind, Value, scalar

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[int, int], None]
Fallback: TypeAlias = Literal["q8_0", "nearest", "error"]
KeyValue: TypeAlias = bool | int | float | str


class WriteOptions(TypedDict, total=False):
    """Each is the flag of that name. `progress` is called with the bytes written and the total."""

    mix: bool
    pure: bool
    tensor_types: Mapping[str, str] | None
    tensor_type_file: PathLike | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    leave_output_tensor: bool
    fallback: Fallback | None
    imatrix: PathLike | None
    prec_a4: Mapping[str, bool] | None
    override_kv: Mapping[str, KeyValue] | None
    split_max_size: int | str | None
    split_max_tensors: int | None
    no_tensor_first_split: bool
    threads: int | None
    scheduler: str | None
    dry_run: bool
    progress: Progress | None


def check_options(options: WriteOptions, kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if options.get("fallback") not in (None, "q8_0", "nearest", "error"):
        raise Error("fallback must be q8_0, nearest or error.")
    if options.get("mix") and options.get("pure"):
        raise Error("--mix and --pure contradict each other. Give one.")
    if (options.get("split_max_tensors") or 0) < 0:
        raise Error("split_max_tensors is negative. Give 1 or more.")


def files_named(options: WriteOptions) -> list[Path]:
    return [Path(name) for name in (options.get("imatrix"), options.get("tensor_type_file")) if name]


def type_patterns(entries: Iterable[str]) -> dict[str, str]:
    """From PATTERN=TYPE. As in llama-quantize, the first pattern that matches a tensor decides."""
    patterns: dict[str, str] = {}
    for entry in entries:
        pattern, _, kind = entry.rpartition("=")
        if not pattern or not kind:
            raise Error(f"'{entry:.200}' is not PATTERN=TYPE.")
        patterns.setdefault(pattern, kind)
    return patterns


def key_override(entry: str) -> tuple[str, KeyValue]:
    """From KEY=TYPE:VALUE, as llama.cpp's tools take it."""
    readers: dict[str, Callable[[str], KeyValue]] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": lambda text: bool(("false", "true").index(text.lower())),
    }
    match = re.fullmatch(r"([^=]+)=(int|float|bool|str):(.*)", entry, re.DOTALL)
    try:
        if match:
            return match[1], readers[match[2]](match[3])
    except ValueError:
        pass
    raise Error(f"'{entry:.200}' is not KEY=TYPE:VALUE, with int, float, bool or str as the TYPE.")


def key_value(key: str, given: KeyValue, existing: Value | None) -> Value:
    """A key that the file has keeps its type, because llama.cpp refuses a key of another."""
    if key == "general.alignment" or key.startswith(("split.", "general.tensor_extra.")):
        raise Error(f"--override-kv cannot set {key}, which describes the file's own layout. Leave it out.")
    usual = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}[type(given)]
    kind = Kind.INT32 if type(given) is int and given < 0 else usual
    if existing and existing.kind != Kind.ARRAY:
        held = type(existing.decode())
        if held is not type(given) and (held, type(given)) != (float, int):
            raise Error(
                f"--override-kv gives {key} as {type(given).__name__}, but it holds {held.__name__}. Correct it."
            )
        kind = existing.kind
    try:
        if isinstance(given, float) and given - given != 0:
            raise OverflowError
        return scalar(kind, given)
    except (struct.error, OverflowError):
        raise Error(f"--override-kv gives {key} the value {given}, which {kind.name.lower()} cannot hold.") from None
