"""The command lines that make a release's files again. They name each input by its name alone, not by its path."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf_tools.common.sizes import byte_count
from gguf_tools.container.parts import whole_path
from gguf_tools.container.types import GgmlType
from gguf_tools.options import CalibrationOptions
from gguf_tools.options.declaration import Declaration, Options, flag_of
from gguf_tools.runtimes.targets import target_named
from gguf_tools.writing.report import Report

from .inputs import PinnedInputs, public_name
from .parsing import size_label
from .recipe import is_set
from .release_file import ReleaseFile


def for_a_file(inputs: PinnedInputs, file: ReleaseFile, report: Report, differences: Collection[str]) -> str:
    """The command for a file that was written. It accepts only the `differences` that the file has."""
    (source, reading), target = inputs.source_of(file), file.target
    output, kind = whole_path(Path(report.output)).name, target.name.lower() if target else "auto"
    splitting = file.splitting.replace(split_max_size=None) if len(report.files) == 1 else file.splitting
    types = file.types.replace(mix=bool(target) and target_named(kind) != target)
    flags = [*_flags([reading, types, file.keys, splitting, file.calibration], accept=tuple(differences))]
    if file.adapter:
        return _line("lora2gguf", source, output, "--outtype", kind, *flags)
    command, type_flag = ("hf2gguf", "--outtype") if inputs.folder else ("gguf-requant", "--type")
    return _line(command, source, output, *([type_flag, kind, *flags] if target else flags or ["COPY"]))


def for_the_matrix(inputs: PinnedInputs, output: str, options: CalibrationOptions) -> str:
    """The command for the importance matrix."""
    flags = _flags([inputs.opening, options], calibrate=None)
    return _line("gguf-calibrate", inputs.source, "--text", _word(options.calibrate), "-o", output, *flags)


def _line(command: str, source: str, *arguments: str) -> str:
    name = public_name(source)
    return shlex.join([command, f"./{name}" if name.startswith("-") else name, *arguments])


def _flags(groups: Iterable[Options], **instead: object) -> Iterator[str]:
    for option, value in (pair for options in groups for pair in options.items()):
        value = instead.get(option.name, value)
        if is_set(value) and value != option.default and option.name != "remote":
            for words in _occurrences(option, value):
                yield from (flag_of(option), *words)


def _occurrences(option: Declaration, value: Any) -> list[list[str]]:
    """The words that follow the flag, for each time that it is given, in the form that `--help` shows."""
    match option.click_settings.get("metavar"), value:
        case _, True:
            return [[]]
        case "SOURCE", _:
            return [[public_name(value)]]
        case "SIZE", _:
            return [[size_label(value) if byte_count(size_label(value)) == value >= 10**6 else str(value)]]
        case "KEY=TYPE:VALUE", _:
            return [[f"{key}={type(item).__name__}:{_word(item)}"] for key, item in value.items()]
        case _, Mapping():
            takes_two = option.click_settings.get("nargs") == 2
            return [[key, _word(item)] if takes_two else [f"{key}={_word(item)}"] for key, item in value.items()]
    return [[_word(item)] for item in (value if isinstance(value, tuple) else [value])]


def _word(item: object) -> str:
    match item:
        case bool():
            return str(item).lower()
        case GgmlType():
            return item.name.lower()
        case Path():
            return item.name
    return str(item)
