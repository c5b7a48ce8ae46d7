"""Turn a model's keys into the files that they ask for: the text model in each type, and its side files."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.common.sizes import byte_count
from gguf_tools.options.declaration import declarations, parse_options
from gguf_tools.runtimes.targets import targets_named

from ..options import ADAPTER_TYPES, AdapterOptions, ConvertOptions, PackedOptions, SourceOptions
from .labels import side_file_word_in
from .manifest import Role
from .recipe import AdapterEntry, Entry, ModelRecipe, TypeEntry
from .release_file import ReleaseFile

DEFAULT_SPLIT_SIZE = 199 * 10**9  # the Hub recommends files of less than 200 GB
# On a model, each of these asks for a file of its own.
_PICKING_TYPES = ("target_size", "target_bpw", "types_from", "quantized_layers")


def files_of(recipe: ModelRecipe) -> list[ReleaseFile]:
    """The text model first. Raises `Error` for a bad value, and for keys that contradict each other.

    The names are those by which `llama-cli -hf` tells a model from its side files.
    """
    entry, given = recipe.entry, recipe.entry.given()
    own_files = [TypeEntry(**{name: given[name]}) for name in _PICKING_TYPES if given.get(name)]
    listed = [*entry.types, *(TypeEntry(memory=memory) for memory in entry.memory), *own_files]
    if not listed:
        raise Error('It asks for no file. Give types, such as types = ["q4_k_m"].')
    models = [_model_file(recipe, own, any(map(_has_budget, listed))) for own in listed]
    if any(map(_asks_for_fp4, models)):  # then the model's keys for activations are meant for those
        models = [it if _asks_for_fp4(it) else _with_own_a4(it, own) for it, own in zip(models, listed, strict=True)]
    files = [
        *models,
        *(_side_file(entry, "mmproj", kind) for kind in entry.mmproj),
        *(_side_file(entry, "mtp", kind) for kind in entry.mtp),
        *(_adapter_file(entry, adapter, kind) for adapter in entry.adapter for kind in adapter.types),
    ]
    _check_names(files)
    return files


def _has_budget(own: TypeEntry) -> bool:
    return bool(own.memory or own.target_size or own.target_bpw)


def _asks_for_fp4(file: ReleaseFile) -> bool:
    types = file.types
    kinds = [file.target and file.target.type, *types.tensor_types.values(), *types.budget_types]
    return bool(types.quantized_layers) or any(kind and kind.is_fp4 for kind in kinds)


def _with_own_a4(file: ReleaseFile, own: TypeEntry) -> ReleaseFile:
    return replace(file, types=file.types.replace(a4_share=own.a4_share, a4_max_kld=own.a4_max_kld))


def _model_file(recipe: ModelRecipe, own: TypeEntry, any_has_budget: bool) -> ReleaseFile:
    entry, memory = recipe.entry, byte_count(own.memory) if own.memory else None
    keys, accept = _keys_of(entry, own), tuple(dict.fromkeys([*entry.accept, *own.accept]))
    if any_has_budget and not _has_budget(own):  # the model's are meant for its budgets
        keys["budget_types"] = own.budget_types
    defaults: dict[str, Any] = {"model_name": entry.name, "target_size": memory}
    defaults["split_max_size"] = None if keys.get("keep_split") else DEFAULT_SPLIT_SIZE
    parsed = recipe.parse(recipe.command, defaults, keys, {"accept": accept, "no_mtp": bool(entry.mtp)})
    types, calibration = parsed.types, parsed.calibration
    types.require_budget_for_its_types()
    (target,) = targets_named([own.type or "auto"], mix=types.mix)

    uncalibrated = calibration.replace(calibrate=None)
    is_quantized = (target and target.type.block > 1) or types.has_budget or types.names_tensor_types
    if not is_quantized:  # the model's calibration and transform are meant for its other files
        types, calibration = types.replace(imatrix=None, include_weights=(), exclude_weights=()), uncalibrated
        types = types.replace(transform=own.transform)
    if entry.adapter and types.transform in ("scale", "auto"):
        raise Error(
            f'transform = "{types.transform}" may scale channels, and the adapters would be wrong on such a file. '
            'Set it to "hadamard" or "none", or publish the adapters with another model.'
        )
    uses_matrix = bool(entry.calibrate and calibration.calibrate and not types.imatrix)
    if not keys.get("error_feedback", True):
        if calibration.calibrate and not entry.calibrate:
            raise Error("With error_feedback = false, calibrate is for the matrix. Set it for the model.")
        calibration = uncalibrated
    label = own.label or _label_of(own)
    return ReleaseFile(
        key=label.lower() if label else own.type or "auto",
        role="model",
        stem=f"{entry.name}-",
        label=label,
        target=target,
        types=types,
        keys=parsed.keys,
        splitting=parsed.splitting,
        reading=parsed.reading,
        calibration=calibration,
        uses_matrix=uses_matrix,
        memory=memory,
        max_kld=keys.get("max_kld"),
        accept=accept,
    )


def _keys_of(entry: Entry, own: TypeEntry) -> dict[str, Any]:
    """A type's own keys win over the model's, and its tables add to the model's."""
    shared, given = {name: it for name, it in entry.given().items() if name not in _PICKING_TYPES}, own.given()
    if fixed := [each.name for each in declarations(SourceOptions) if each.name in given]:
        raise Error(f"{fixed[0]} says how the source is read. Set it for the model, not for a type.")
    asked = sum(map(bool, (own.type, own.memory, own.target_size, own.target_bpw)))
    if asked > 1 or not (asked or own.types_from or own.quantized_layers):
        raise Error(
            "Each table in types needs one of type, memory, target_size and target_bpw, or else types_from or "
            "quantized_layers."
        )
    keys = shared | given
    for name in given.keys() & shared.keys():
        if isinstance(given[name], dict):
            others = {pattern: value for pattern, value in shared[name].items() if pattern not in given[name]}
            # The first pattern wins for a type, and the last for a tag.
            keys[name] = given[name] | others if name == "tensor_types" else others | given[name]
    is_mix = own.type not in (None, "auto", "nvfp4") and not keys.get("pure")  # llama-quantize has no NVFP4
    return {"mix": is_mix} | keys


def _label_of(own: TypeEntry) -> str | None:
    if own.memory:
        return f"for_{size_label(byte_count(own.memory))}"
    if own.target_size:
        return size_label(byte_count(own.target_size))
    if own.target_bpw:
        return f"{own.target_bpw:g}bpw"
    return None if own.type else "mixed" if own.quantized_layers else "copied"


def size_label(count: int) -> str:
    """A number of bytes as a file's name has it, such as 4.5GB."""
    unit, name = next((unit, name) for unit, name in ((10**9, "GB"), (10**6, "MB"), (1, "B")) if count >= unit)
    return f"{round(count / unit, 2):g}{name}"


def _side_file(entry: Entry, role: Role, kind: str) -> ReleaseFile:
    """The model's other keys are about the text model's tensors and metadata."""
    packed = {each.name: getattr(entry, each.name) for each in declarations(PackedOptions)}
    keys = {role: True, "model_name": entry.model_name or entry.name, "accept": entry.accept, "mix": entry.mix}
    parsed = parse_options(ConvertOptions, keys | packed)
    return ReleaseFile(
        key=f"{role}:{kind}",
        role=role,
        stem=f"{role}-{entry.name}-",
        target=targets_named([kind], mix=entry.mix)[0],
        types=parsed.types,
        reading=parsed.reading,
        accept=tuple(entry.accept),
    )


def _adapter_file(entry: Entry, adapter: AdapterEntry, kind: str) -> ReleaseFile:
    if kind not in ADAPTER_TYPES:
        raise Error(f"An adapter is not written as '{kind}'. Give one of {', '.join(ADAPTER_TYPES)}.")
    # llama-cli knows no adapters. It would take one for the model if a `-` came before the type, or if it sorted first.
    return ReleaseFile(
        key=f"lora:{adapter.name}:{kind}",
        role="lora",
        stem=f"{entry.name}-lora-{adapter.name}_",
        target=targets_named([kind])[0],
        reading=AdapterOptions(accept=tuple(entry.accept)),
        adapter=adapter.name,
        accept=tuple(entry.accept),
    )


def _check_names(files: list[ReleaseFile]) -> None:
    """What shows with no source opened. `labels.check_names` sees the names that planning gives."""
    labels = [(file.label or (file.target.name if file.target else "auto")).upper() for file in files]
    names = Counter(zip((file.stem for file in files), labels, strict=True))
    keys = Counter(file.key for file in files)
    for file, label in zip(files, labels, strict=True):
        key = {"model": "types", "lora": "An adapter"}.get(file.role, file.role)
        if names[file.stem, label] > 1 or keys[file.key] > 1:
            remedy = "Leave one out" + (", or give it a label" if file.role == "model" else "")
            raise Error(f"{key} names one type twice: {label}. {remedy}.")
        if file.role == "model" and (word := side_file_word_in(f"{file.stem}{file.label or ''}")):
            raise Error(
                f"llama-cli would not take a file with '{word}' in its name for a model. Change the "
                f"{'name' if word in file.stem else 'label'}; capitals are enough."
            )
        if re.search(r"(^|-)\d{5}-of-\d{5}$", file.label or ""):
            raise Error(f"llama-cli would take a file with the label {file.label} for a part of one. Change the label.")
