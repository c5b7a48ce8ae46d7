"""From a draft and the new type of each weight to the plan of a whole model: scale tensors, tags and keys follow."""

from collections.abc import Mapping

import numpy as np

from ..common.errors import some
from ..container.values import Kind, Metadata, scalar
from ..options import WriteOptions, key_value
from ..runtimes.precision import overridden, read_tags, write_tags
from ..runtimes.targets import Target
from ..tensors.sources import constant
from .choose_types import Draft
from .importance import KEY_PREFIX
from .plan import (
    FILE_TYPE_KEY,
    QUANTIZATION_VERSION,
    QUANTIZATION_VERSION_KEY,
    Plan,
    PlannedTensor,
    commonest_type,
    kept,
)

_INTEGER_KINDS = (Kind.UINT32, Kind.INT32, Kind.UINT64, Kind.INT64)


def assemble(
    draft: Draft,
    target: Target | None,
    chosen: Mapping[str, PlannedTensor],
    importance_keys: Metadata,
    prec_a4: Mapping[str, bool],
    options: WriteOptions,
) -> Plan:
    changed = [tensor for tensor in chosen.values() if not tensor.copied]
    tensors = _with_scales(draft, chosen, changed)
    metadata = dict(draft.metadata)
    _retag(metadata, tensors, changed, prec_a4)
    label, file_type = _file_type(target, list(chosen.values()), tensors)
    if changed:
        _correct_keys(metadata, file_type, changed)
        metadata |= importance_keys if any(tensor.importance for tensor in changed) else {}
    for key, given in (options.get("override_kv") or {}).items():
        metadata[key] = key_value(key, given, metadata.get(key))
    warnings = draft.warnings + _warnings(target, changed)
    return Plan(metadata, tensors, label, warnings, draft.version, is_mix=bool(target and target.is_mix))


def _with_scales(
    draft: Draft, chosen: Mapping[str, PlannedTensor], changed: list[PlannedTensor]
) -> list[PlannedTensor]:
    folded = {name for tensor in changed for name in draft.weights[tensor.name].scales}
    others = {tensor.name: tensor for tensor in draft.tensors if tensor.name not in folded}
    new_scales = {}
    for tensor in changed:
        if tensor.divisors:
            name, values = tensor.name.removesuffix(".weight") + ".scale", np.array(tensor.divisors, np.float32)
            if own := others.pop(name, None):  # a parameter of the model, as in Gemma 4
                values *= own.source.floats(0, own.source.rows).reshape(-1)
            new_scales[tensor.name] = [kept(name, constant(name, values), "a scale of its weight")]
    return [each for name, tensor in others.items() for each in (chosen.get(name, tensor), *new_scales.get(name, []))]


def _retag(
    metadata: Metadata, tensors: list[PlannedTensor], changed: list[PlannedTensor], overrides: Mapping[str, bool]
) -> None:
    before, stale = read_tags(metadata), {tensor.name for tensor in changed}
    # Nothing has calibrated a newly encoded FP4 weight for 4-bit activations.
    fresh = {tensor.name: False for tensor in changed if tensor.type.is_fp4}
    after = overridden({name: it for name, it in before.items() if name not in stale} | fresh, overrides, tensors)
    if after != before:
        write_tags(metadata, after)


def _file_type(
    target: Target | None, chosen: list[PlannedTensor], tensors: list[PlannedTensor]
) -> tuple[str | None, int | None]:
    quantized = commonest_type(tensor for tensor in tensors if tensor.type.is_quantized)
    is_reached = target and any(target.is_mix or tensor.type == target.type for tensor in chosen)
    if target and is_reached and (target.type.is_quantized or not quantized):
        return target.name, target.file_type
    kind = quantized or commonest_type(tensors)
    return (kind.name, kind.file_type) if kind else (None, None)


def _correct_keys(metadata: Metadata, file_type: int | None, changed: list[PlannedTensor]) -> None:
    """Change the keys that would now be false, and add none."""
    truths = {FILE_TYPE_KEY: file_type}
    if any(tensor.type.is_quantized for tensor in changed):
        truths[QUANTIZATION_VERSION_KEY] = QUANTIZATION_VERSION
    for key, number in truths.items():
        if key in metadata and number is not None:
            kind = metadata[key].kind
            metadata[key] = scalar(kind if kind in _INTEGER_KINDS else Kind.UINT32, number)
    for key in [key for key in metadata if key.startswith(KEY_PREFIX)]:
        del metadata[key]


def _warnings(target: Target | None, changed: list[PlannedTensor]) -> list[str]:
    warnings = []
    if again := [it.source.stored_as for it in changed if it.source.is_quantized and it.type.is_quantized]:
        warnings.append(
            f"Requantizing {len(again)} tensors that are already quantized ({some(sorted(set(again)))}), so the errors "
            "add up. Start from 16-bit weights if you have them."
        )
    if target and target.name == "Q2_K_S" and not any(tensor.importance for tensor in changed):
        warnings.append("Q2_K_S does much harm without --imatrix; llama-quantize refuses to write it so.")
    return warnings
