"""The files that a recipe's entry asks for: the text model in each type, and its side files."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import byte_count
from gguf_tools.options import RequantOptions
from gguf_tools.options.declaration import Options, declarations, parse_options
from gguf_tools.runtimes.mixes import ALIASES, MIXES
from gguf_tools.runtimes.targets import Target, target_named

from ..options import ConvertOptions
from .manifest import Calibration, Role
from .recipe import RECIPE_OPTIONS, SIDE_FILE_WORDS, AdapterEntry, Entry, TypeEntry

OPENING = ("architecture", "mistral_format")  # gguf-verify too must open the source so
BUDGETS = ("target_size", "target_bpw")
_FOR_SIDE_FILES = ("model_name", "mix", "requantize", "fp8_as_q8")
_FOR_CALIBRATION = ("calibrate", "effort", "imatrix", "include_weights", "exclude_weights")
_PICKING_TYPES = (*BUDGETS, "types_from")  # on a model, each of these asks for a file of its own
_NAMING_TYPES = ("tensor_types", "tensor_type_file", "output_tensor_type", "token_embedding_type", *_PICKING_TYPES)


@dataclass(frozen=True)
class WantedFile:
    """One file of a release, or the parts of one."""

    key: str  # what the manifest and the report call it, such as `q8_0` or `mmproj:f16`
    role: Role
    kind: str  # as --outtype takes it
    stem: str  # what its name has before the type
    keywords: dict[str, Any] = field(default_factory=dict)  # for the conversion, as the recipe has them
    label: str | None = None  # what its name has in place of the type
    memory: int | None = None
    max_kld: float | None = None
    accept: tuple[str, ...] = ()  # names of differences, for the conversion; and globs, for gguf-verify
    uses_matrix: bool = False  # the one that is measured for the release
    adapter: AdapterEntry | None = None

    @property
    def target(self) -> Target | None:
        """None stands for `auto`."""
        return None if self.kind == "auto" else target_named(self.kind, mix=self.keywords.get("mix", False))

    @property
    def has_budget(self) -> bool:
        """Whether its types are picked for a size."""
        return bool(self.memory or any(name in self.keywords for name in BUDGETS))

    @property
    def calibration(self) -> Calibration | None:
        """How it is calibrated, in the manifest's words."""
        if "calibrate" in self.keywords:
            return "error feedback"
        return "importance matrix" if self.uses_matrix or "imatrix" in self.keywords else None


def files_of(entry: Entry) -> list[WantedFile]:
    """The text model first. Raises `Error` for keys that contradict each other.

    The names are those by which `llama-cli -hf` tells a model from its side files.
    """
    given = entry.given()
    own_files = [TypeEntry(**{name: given[name]}) for name in _PICKING_TYPES if given.get(name)]
    listed = [*entry.types, *(TypeEntry(memory=memory) for memory in entry.memory), *own_files]
    if not listed:
        raise Error('It asks for no file. Give types, such as types = ["q4_k_m"].')
    files = [_model_file(entry, each) for each in listed]
    for_side_files = {name: given[name] for name in _FOR_SIDE_FILES if given.get(name)}
    accept = tuple(entry.accept)
    sides: dict[Role, list[str]] = {"mmproj": entry.mmproj, "mtp": entry.mtp}
    for role, kinds in sides.items():
        keywords = for_side_files | {role: True}
        stem = f"{role}-{entry.name}-"
        files += [WantedFile(f"{role}:{kind}", role, kind, stem, keywords, accept=accept) for kind in kinds]
    # llama-cli knows no adapters. It would take one for the model if a `-` came before the type, or if it sorted first.
    files += [
        WantedFile(
            f"lora:{each.name}:{kind}", "lora", kind, f"{entry.name}-lora-{each.name}_", accept=accept, adapter=each
        )
        for each in entry.adapter
        for kind in each.types
    ]
    _check_names(files)
    return files


def _model_file(entry: Entry, own: TypeEntry) -> WantedFile:
    if fixed := [name for name in OPENING if name in own.given()]:
        raise Error(f"{fixed[0]} says how the source is read. Set it for the model, not for a type.")
    keys = _merged({name: value for name, value in entry.given().items() if name not in _PICKING_TYPES}, own.given())
    kind, budgets = own.type or "auto", [name for name in BUDGETS if keys.get(name)] + ["memory"] * bool(own.memory)
    if len(budgets) + bool(own.type) > 1 or not (budgets or own.type or keys.get("types_from")):
        raise Error("Each table in types needs one of type, memory, target_size and target_bpw, or else types_from.")
    if entry.version >= 2 and own.type and "mix" not in keys:
        keys["mix"] = kind not in ("auto", "nvfp4") and not keys.get("pure")  # llama-quantize has no NVFP4
    apart = (*OPENING, "accept")
    keywords = {name: value for name, value in keys.items() if name in RECIPE_OPTIONS and name not in apart and value}
    if entry.mtp:
        keywords["no_mtp"] = True
    for options in (ConvertOptions, RequantOptions):
        parse_options(options, only_those_of(options, keywords))

    is_float = kind == "auto" or not target_named(kind).type.is_quantized
    if entry.version >= 2 and is_float and not budgets and keywords.keys().isdisjoint(_NAMING_TYPES):
        keywords = {name: value for name, value in keywords.items() if name not in _FOR_CALIBRATION}
    has_matrix = entry.version >= 2 and bool(entry.given().get("calibrate"))
    uses_matrix = has_matrix and "calibrate" in keywords and "imatrix" not in keywords
    if not keys.get("error_feedback", True):
        if "calibrate" in keywords and not has_matrix:
            raise Error("With error_feedback = false, calibrate is for the matrix. Set it for the model.")
        keywords = {name: value for name, value in keywords.items() if name not in ("calibrate", "effort")}
    label = own.label or _label_of(own)
    return WantedFile(
        key=label.lower() if label else kind,
        role="model",
        kind=kind,
        stem=f"{entry.name}-",
        keywords=keywords,
        label=label,
        memory=byte_count(own.memory) if own.memory else None,
        max_kld=keys.get("max_kld"),
        accept=tuple(dict.fromkeys([*entry.accept, *own.accept])),
        uses_matrix=uses_matrix,
    )


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A type's own keys win. Its tables add to the model's."""
    keys = shared | own
    for name in own.keys() & shared.keys():
        if isinstance(own[name], dict):
            others = {entry: value for entry, value in shared[name].items() if entry not in own[name]}
            # The first pattern wins for a type, and the last for a tag.
            keys[name] = own[name] | others if name == "tensor_types" else others | own[name]
    return keys


def _label_of(own: TypeEntry) -> str | None:
    def size(given: int | str) -> str:
        count = byte_count(given)
        unit, name = next((unit, name) for unit, name in ((10**9, "GB"), (10**6, "MB"), (1, "B")) if count >= unit)
        return f"{round(count / unit, 2):g}{name}"

    if own.memory:
        return f"for_{size(own.memory)}"
    if target_size := own.given().get("target_size"):
        return size(target_size)
    if bits := own.given().get("target_bpw"):
        return f"{bits:g}bpw"
    return None if own.type else "copied"


def _check_names(files: list[WantedFile]) -> None:
    labels = [(file.label or (file.target.name if file.target else "auto")).upper() for file in files]
    names = Counter(zip((file.stem for file in files), labels, strict=True))
    keys = Counter(file.key for file in files)
    for file, label in zip(files, labels, strict=True):
        key = {"model": "types", "lora": "An adapter"}.get(file.role, file.role)
        if names[file.stem, label] > 1 or keys[file.key] > 1:
            remedy = "Leave one out" + (", or give it a label" if file.role == "model" else "")
            raise Error(f"{key} names one type twice: {label}. {remedy}.")
        if word := next((word for word in (*SIDE_FILE_WORDS, "imatrix") if word in (file.label or "")), None):
            raise Error(f"llama-cli would not take a file with '{word}' in its name for a model. Change the label.")


def only_those_of(options: type[Options], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a command has."""
    names = {declaration.name for declaration in declarations(options)}
    return {name: value for name, value in keywords.items() if name in names}


def plain_type_warnings(entry: Entry, files: list[WantedFile]) -> list[Diagnostic]:
    """In version 1 a name such as q2_k is the plain type, which is not what a downloader takes it for."""
    targets = [file.target for file in files if file.role == "model" and entry.version == 1]
    plain = [it.name for it in targets if it and not it.mix and it.name != "Q8_0" and it.name in (*MIXES, *ALIASES)]
    return [
        note(
            "plain-type",
            name,
            f"{name} is the plain type here, not llama-quantize's mix of that name. Rows that its blocks do not divide "
            "get Q8_0, so the file can be larger than one of more bits. Set schema_version = 2, or mix = true.",
        )
        for name in plain
    ]
