"""Choose the type of each tensor of a converted model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.errors import some
from gguf_tools.plan import (
    KV_SCALE_SUFFIXES,
    SCALE_SUFFIXES,
    PlannedTensor,
    commonest_type,
    encoded,
    kept,
    misfit_reason,
)
from gguf_tools.scales import applies_scale
from gguf_tools.sources import Source, constant

from .model.builder import Mapped, Role

_HALF_TYPES = (types.BF16, types.F16)


@dataclass(frozen=True)
class Wishes:
    outtype: GgmlType | None  # None is `auto`
    requantize: bool
    fp8_as_q8: bool


def choose_types(
    architecture: str, mapped: Mapping[str, Mapped], wishes: Wishes, warnings: list[str]
) -> list[PlannedTensor]:
    reasons = {name: _why_decoded(each.source, applies_scale(architecture, name)) for name, each in mapped.items()}
    stored = Counter(each.source.packing.type for each in mapped.values() if each.source.packing)
    half = max(_HALF_TYPES, key=lambda kind: (stored[kind], kind == types.F16))
    tensors = []
    for name, each in mapped.items():
        if not (wishes.fp8_as_q8 and name.endswith(KV_SCALE_SUFFIXES)):
            tensors += [tensor := _choose(name, each, reasons[name], wishes, half), *_scales(tensor)]

    decoded = defaultdict(list)
    for name, each in mapped.items():
        if each.role != Role.FLOAT and (why := reasons[name]) and not _is_asked(each.source, wishes):
            decoded[why].append(name)
    warnings += [f"Decoded {some(names, 3)}: {why}." for why, names in decoded.items()]
    return tensors


def file_type_of(tensors: list[PlannedTensor], outtype: GgmlType | None) -> GgmlType | None:
    if outtype and outtype.is_quantized and any(tensor.type == outtype for tensor in tensors):
        return outtype
    quantized = commonest_type(tensor for tensor in tensors if tensor.type.is_quantized)
    return quantized or outtype or commonest_type(tensor for tensor in tensors if tensor.type in _HALF_TYPES)


def _why_decoded(source: Source, takes_scale: bool) -> str | None:
    if source.packing and source.packing.scale is not None and not takes_scale:
        return "llama.cpp applies no scale to this tensor, so the scale is folded in"
    return source.why_decoded


def _is_fp8(source: Source) -> bool:
    return types.F8_E4M3.name in source.stored_as


def _is_asked(source: Source, wishes: Wishes) -> bool:
    return wishes.requantize or (wishes.fp8_as_q8 and _is_fp8(source))


def _choose(name: str, each: Mapped, why: str | None, wishes: Wishes, half: GgmlType) -> PlannedTensor:
    source = each.source
    stored = source.packing.type if source.packing else None
    if each.role == Role.FLOAT:
        return PlannedTensor(name, source, types.F32, "kept", "llama.cpp reads it as F32", copied=False)
    if stored and stored.is_quantized and not why and not _is_asked(source, wishes):
        return kept(name, source, "exact: its codes are repacked")
    if stored not in _HALF_TYPES:
        stored = half
    if wishes.fp8_as_q8 and _is_fp8(source) and not (wishes.requantize and wishes.outtype):
        wanted, reason = types.Q8_0, "--fp8-as-q8"
    else:
        wanted = wishes.outtype or stored
        reason = "--requantize" if source.is_quantized else "--outtype" if wishes.outtype else "16 bits by default"
    tensor = encoded(name, source, wanted, reason)
    if tensor is None:
        tensor = encoded(name, source, stored, reason)
        assert tensor
        tensor = replace(tensor, action="kept" if tensor.copied else "fallback", reason=misfit_reason(source))
    return replace(tensor, reason=f"decoded: {why}") if why else tensor


def _scales(weight: PlannedTensor) -> Iterator[PlannedTensor]:
    packing = weight.source.packing
    if weight.copied and packing:
        for suffix, values in zip(SCALE_SUFFIXES, (packing.scale, packing.input_scale), strict=True):
            name = weight.name.removesuffix(".weight") + suffix
            if values is not None and not name.endswith("ffn_gate_up_exps.input_scale"):  # llama.cpp refuses that one
                yield kept(name, constant(weight.source.origin, values), "a scale of its weight")
