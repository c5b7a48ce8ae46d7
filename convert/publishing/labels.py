"""Which file `llama-cli -hf REPO:LABEL` fetches. llama.cpp goes by the names alone, and takes the first that fits."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.container.parts import whole_path

from .manifest import Build

SIDE_FILE_WORDS = ("mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
_DEFAULT_LABELS = ("Q4_K_M", "Q8_0")
_LATER_PART = re.compile(r".+-(?!00001)\d{5}-of-(?!0000[01])\d{5}\.gguf")


def side_file_word_in(name: str) -> str | None:
    """The word for which llama.cpp takes a file of this name for no model, if it has one."""
    return next((word for word in (*SIDE_FILE_WORDS, "imatrix") if word in name), None)


def fetched(label: str | None, names: Iterable[str], *, in_b9222: bool = False) -> str | None:
    """The file of a repository that is loaded, or its first part. In b9222 a label may begin within a word."""
    models = [
        name
        for name in sorted(names, key=lambda name: ("/" not in name, name))  # as the Hub lists them
        if name.endswith(".gguf") and not side_file_word_in(Path(name).name) and not _LATER_PART.fullmatch(name)
    ]
    start = "" if in_b9222 else "(^|[-./])"
    for each in [label] if label else _DEFAULT_LABELS:
        pattern = re.compile(f"{start}{each}[.-]", re.IGNORECASE)  # not escaped: there too, a dot is any character
        if found := next(filter(pattern.search, models), None):
            return found
    return models[0] if models and not label else None


def tag_of(build: Build, names: Collection[str]) -> str:
    """What fetches a file in every llama.cpp: its label, or failing that its whole name."""
    name = build.files[0].name
    return build.label if fetched(build.label, names, in_b9222=True) == name else whole_path(Path(name)).stem


def check_names(builds: Iterable[Build], matrix: str | None, foreign: Collection[str]) -> list[Diagnostic]:
    """Raise `Error` unless each build has files of its own, and llama.cpp finds each model by its label.

    `matrix` is the name of the importance matrix, and `foreign` are the repository's other files. Gives any warning.
    """
    builds = list(builds)
    _check_distinct(builds, matrix)
    ours = [file.name for build in builds for file in build.files]
    for build in builds:
        if build.role == "model":
            _check_label(build, ours, foreign)
    _check_default(builds, [*ours, *foreign])
    return [
        note(
            "label-in-b9222",
            build.label,
            f"For the label {build.label}, llama.cpp b9222 fetches the BF16 file. The card gives :{tag} for it.",
        )
        for build in builds
        if build.role == "model" and (tag := tag_of(build, [*ours, *foreign])) != build.label
    ]


def _check_distinct(builds: Sequence[Build], matrix: str | None) -> None:
    """Letter case does not tell files apart on macOS and Windows, nor labels in llama.cpp."""
    owners = {matrix.lower(): "the importance matrix"} if matrix else {}
    for build in builds:
        whole = whole_path(Path(build.files[0].name)).name
        if other := owners.get(whole.lower()):
            raise Error(
                f"{build.type} gives the file name of another type in the recipe: {whole}, as {other} does. "
                "Leave one of the two out, or give it another label."
            )
        owners[whole.lower()] = build.type


def _check_label(build: Build, ours: Collection[str], foreign: Collection[str]) -> None:
    name = build.files[0].name
    if word := side_file_word_in(name):
        raise Error(
            f"llama-cli would not take {name} for a model, since it has '{word}' in its name. "
            "Change the model's name or the label; capitals are enough."
        )
    for in_b9222 in (False, True):
        found = fetched(build.label, [*ours, *foreign], in_b9222=in_b9222)
        # These two are llama.cpp's own names, which every repository with both types has.
        is_usual = in_b9222 and build.label == "F16" and bool(found and re.search(r"-BF16[.-]", found))
        if found != name and not is_usual:
            remedy = f", or take {found} out of the repository" if found in foreign else ""
            raise Error(
                f"{_command(build.label, in_b9222)} would fetch {found or 'nothing'}, and not {name}. "
                f"Give that type a label that is in no other file's name{remedy}."
            )


def _check_default(builds: Sequence[Build], names: Collection[str]) -> None:
    """llama.cpp knows no adapters, so one may pass for the model."""
    adapters = {build.files[0].name for build in builds if build.role == "lora"}
    for in_b9222 in (False, True):
        if (found := fetched(None, names, in_b9222=in_b9222)) in adapters:
            raise Error(
                f"{_command(None, in_b9222)} would take the adapter {found} for the model. "
                "Add q4_k_m or q8_0 to the model's types, which it looks for first."
            )


def _command(label: str | None, in_b9222: bool) -> str:
    return f"`llama-cli -hf REPO{f':{label}' if label else ''}`{' of llama.cpp b9222' if in_b9222 else ''}"
