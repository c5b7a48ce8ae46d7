"""Read the values of options: from the command line's text, and from what a Python caller passes."""

import os
import re
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias, TypeVar

from ..codecs import encodable_type
from ..common import limits
from ..common.errors import Error
from ..common.sizes import byte_count
from ..container.types import GgmlType

PathLike: TypeAlias = str | os.PathLike[str]
KeyValue: TypeAlias = bool | int | float | str
Item = TypeVar("Item")

GENERATED, CORPUS = Path("self"), Path("builtin")  # in place of a calibration text
# As the keys tokenizer.ggml.ROLE_token_id spell them, the misspelt one too.
_TOKEN_ROLES = (
    *("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask"),
    *("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep", "prefix", "suffix", "middle"),
)
TOKEN_TYPES = {"normal": 1, "control": 3, "user-defined": 4, "unused": 5}  # as tokenizer.ggml.token_type has them


class Fallback(StrEnum):
    """What a weight gets if the blocks of its type do not divide its rows."""

    Q8_0 = "q8_0"
    NEAREST = "nearest"
    ERROR = "error"


def input_file(name: PathLike) -> Path | None:
    """The path of a file that is to be read. An empty name is no file."""
    return Path(name) if name else None


def is_generated(text: PathLike | None) -> bool:
    """Whether this stands for text that the model generates. A file that is really called `self` is read."""
    return text is not None and Path(text) == GENERATED and not GENERATED.is_file()


def is_corpus(text: PathLike | None) -> bool:
    """Whether this stands for the built-in corpus. A file that is really called `builtin` is read."""
    return text is not None and Path(text) == CORPUS and not CORPUS.is_file()


def as_file(text: PathLike | None) -> Path | None:
    """The file that a calibration text is read from, if it has one."""
    return Path(text) if text and not is_generated(text) and not is_corpus(text) else None


def tensor_type(name: str) -> GgmlType | None:
    """A plain type. An empty name is no type."""
    return encodable_type(name) if name else None


def tensor_types(given: str | Iterable[str]) -> tuple[GgmlType, ...]:
    """Plain types, each once, from names that may have commas between them."""
    texts = [given] if isinstance(given, str) else given
    return tuple(dict.fromkeys(encodable_type(name.strip()) for text in texts for name in text.split(",")))


def size(given: float | str) -> int | None:
    """Bytes, from a number or from text such as 48G."""
    return byte_count(str(given)) if given else None


def size_limit(given: float | str) -> int | None:
    """The most bytes in one part. As in llama.cpp's tools, zero is no limit."""
    return None if given == "0" else size(given)


def count_limit(count: int) -> int | None:
    """The most tensors in one part. Zero is no limit."""
    return count or None


def one_or_several(given: Item | Iterable[Item]) -> tuple[Item, ...]:
    """For an option that repeats. A single string or path counts as a list of one."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return (given,)
    return tuple(given)


def as_paths(given: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    """One path or several."""
    return (Path(given),) if isinstance(given, str | os.PathLike) else tuple(map(Path, given))


def frozen(given: Mapping[str, Item]) -> Mapping[str, Item]:
    """A copy that cannot be changed."""
    return MappingProxyType(dict(given))


def types_by_pattern(given: Mapping[str, str]) -> Mapping[str, GgmlType]:
    """Look up the type of each pattern."""
    return frozen({pattern: encodable_type(name) for pattern, name in given.items()})


def layer_numbers(given: str | Iterable[int | str]) -> tuple[int, ...]:
    """From numbers, or from texts with commas between them. Raises `Error` for anything else."""
    listed = [given] if isinstance(given, str) else given
    texts = [text.strip() for each in listed for text in str(each).split(",")]
    if not all(map(str.isdecimal, texts)):
        raise Error(f"'{','.join(texts):.200}' is not a list of layers. Give numbers with commas, such as 20,21.")
    return tuple(sorted(set(map(int, texts))))


def special_token_key(role: str) -> str:
    """The key for a token's role, such as `eos`. Raises `Error` if there is no such role."""
    if role not in _TOKEN_ROLES:
        raise Error(f"A token has no role '{role:.80}'. Choose from {', '.join(_TOKEN_ROLES)}.")
    return f"tokenizer.ggml.{role}_token_id"


def tokens_by_role(given: Mapping[str, str]) -> Mapping[str, str]:
    """A frozen copy. Raises `Error` for an unknown role."""
    for role in given:
        special_token_key(role)
    return frozen(given)


def token_ids_by_role(given: Mapping[str, int] | Iterable[tuple[str, str]]) -> Mapping[str, int]:
    """A frozen copy, with ids as numbers. Raises `Error` for an unknown role, or an id that is no whole number."""
    texts = tokens_by_role({role: str(number) for role, number in dict(given).items()})
    if wrong := [text for text in texts.values() if not text.isdecimal()]:
        raise Error(
            f"'{wrong[0]:.80}' is no token's id. Give a whole number, or the token's text with --special-token."
        )
    return frozen({role: int(text) for role, text in texts.items()})


def types_by_token(given: Mapping[str, str]) -> Mapping[str, str]:
    """A frozen copy, with each type spelt as in `TOKEN_TYPES`. Raises `Error` for an unknown one."""
    names = {token: name.lower().replace("_", "-") for token, name in given.items()}
    if wrong := [name for name in names.values() if name not in TOKEN_TYPES]:
        raise Error(f"'{wrong[0]:.80}' is no type of a token. Choose from {', '.join(TOKEN_TYPES)}.")
    return frozen(names)


def types_by_token_id(given: Mapping[int, str] | Mapping[str, str]) -> Mapping[str, str]:
    """As `types_by_token`, with the ids as text, as a recipe has them. Raises `Error` for one that is no number."""
    if wrong := [str(number) for number in given if not re.fullmatch(r"[0-9]{1,18}", str(number))]:
        raise Error(f"'{wrong[0]:.80}' is no token's id. Give a whole number, or the token's text with --token-type.")
    return types_by_token({str(number): name for number, name in given.items()})


def token_id_entries(entries: Iterable[tuple[str, str]]) -> dict[int, str]:
    """From ID TYPE."""
    return {int(number): name for number, name in types_by_token_id(dict(entries)).items()}


def parse_bool(text: str) -> bool:
    """From true or false, in any letter case. Raises `ValueError` for anything else."""
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def type_patterns(entries: Iterable[str]) -> dict[str, str]:
    """From PATTERN=TYPE. As in llama-quantize, the first pattern that matches a tensor decides."""
    patterns: dict[str, str] = {}
    for entry in entries:
        pattern, _, kind = entry.rpartition("=")
        if not pattern or not kind:
            raise Error(f"'{entry:.200}' is not PATTERN=TYPE.")
        patterns.setdefault(pattern, kind)
    return patterns


def key_overrides(entries: Iterable[str]) -> dict[str, KeyValue]:
    """From KEY=TYPE:VALUE, as llama.cpp's tools take it."""
    readers: dict[str, Callable[[str], KeyValue]] = {"int": int, "float": float, "str": str, "bool": parse_bool}
    overrides = {}
    for entry in entries:
        malformed = Error(f"'{entry:.200}' is not KEY=TYPE:VALUE, with int, float, bool or str as the TYPE.")
        match = re.fullmatch(r"([^=]+)=(int|float|bool|str):(.*)", entry, re.DOTALL)
        if not match:
            raise malformed
        key, kind, text = match.groups()
        try:
            overrides[key] = readers[kind](text)
        except ValueError:
            raise malformed from None
    return overrides


class TagPatterns(UserDict[str, bool]):
    """The patterns of `--prec-a4`, with the files that some were read from, which no output may replace."""

    files: tuple[Path, ...] = ()


def tag_patterns(given: Mapping[str, bool]) -> Mapping[str, bool]:
    """A copy that remembers its files, if it has any."""
    return given.copy() if isinstance(given, TagPatterns) else frozen(given)


def precision_patterns(arguments: Iterable[str]) -> TagPatterns:
    """From PATTERN=true or PATTERN=false, and from @FILE with more of those."""
    tags = TagPatterns()
    for argument in arguments:
        entries = [argument]
        if argument.startswith("@"):
            file = Path(argument[1:])
            entries = entries_in(file)
            tags.files += (file,)
        for entry in entries:
            pattern, _, value = entry.rpartition("=")
            if not pattern or value.lower() not in ("true", "false"):
                raise Error(f"{entry[:200]!r} is not PATTERN=true or PATTERN=false.")
            tags.pop(pattern, None)  # a repeated pattern takes its later place
            tags[pattern] = parse_bool(value)
    return tags


def entries_in(path: Path) -> list[str]:
    """The words of a file of patterns, less comments from `#` on. It may be a pipe. Raises `Error` past the limits."""
    from ..storage.documents import read_settings  # it imports pydantic, which --help does without

    entries = re.sub("#.*", "", read_settings(path)).split(maxsplit=limits.MAX_PATTERNS)
    if len(entries) > limits.MAX_PATTERNS:
        raise Error(
            f"{path} is over the limit of {limits.MAX_PATTERNS} entries. Let one pattern match several tensors."
        )
    return entries
