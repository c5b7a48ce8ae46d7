"""The type of each tensor of a converted model when no type is asked for, and which tensors may get another."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gguf_tools.common.errors import some
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.planning.choose_types import Weight
from gguf_tools.planning.plan import KV_SCALE_SUFFIXES, SCALE_SUFFIXES, PlannedTensor, kept, planned
from gguf_tools.runtimes.scales import applies_scale
from gguf_tools.tensors.sources import Source, constant

from ..mapping.builder import Mapped, Role

_HALF_TYPES = (types.BF16, types.F16)


@dataclass(frozen=True)
class Wishes:
    requantize: bool
    fp8_as_q8: bool


def default_types(
    architecture: str, mapped: Mapping[str, Mapped], wishes: Wishes, warnings: list[str]
) -> tuple[list[PlannedTensor], dict[str, Weight]]:
    stored = Counter(each.source.packing.type for each in mapped.values() if each.source.packing)
    half = max(_HALF_TYPES, key=lambda kind: (stored[kind], kind == types.F16))
    tensors, weights, decoded = [], {}, defaultdict(list)
    for name, each in mapped.items():
        source = each.source
        if each.role == Role.FLOAT:
            if not (wishes.fp8_as_q8 and name.endswith(KV_SCALE_SUFFIXES)):
                tensors.append(
                    PlannedTensor(name, source, types.F32, "kept", "llama.cpp reads it as F32", copied=False)
                )
            continue
        why = _why_decoded(source, applies_scale(architecture, name))
        tensor, follows = _default(name, source, why, wishes, half)
        scales = list(_scales(tensor))
        tensors += [tensor, *scales]
        weights[name] = Weight(source, tuple(scale.name for scale in scales), follows, follows)
        if why and follows and not wishes.requantize:
            decoded[why].append(name)
    warnings += [f"Decoded {some(names, 3)}: {why}." for why, names in decoded.items()]
    return tensors, weights


def _why_decoded(source: Source, takes_scale: bool) -> str | None:
    if source.packing and source.packing.scale is not None and not takes_scale:
        return "llama.cpp applies no scale to this tensor, so the scale is folded in"
    return source.why_decoded


def _default(name: str, source: Source, why: str | None, wishes: Wishes, half: GgmlType) -> tuple[PlannedTensor, bool]:
    """The tensor's plan, and whether `--outtype` applies to it."""
    stored = source.packing.type if source.packing else None
    if wishes.fp8_as_q8 and types.F8_E4M3.name in source.stored_as:
        fits = source.row_length % types.Q8_0.block == 0
        return planned(name, source, types.Q8_0 if fits else half, "--fp8-as-q8"), wishes.requantize
    if stored and stored.is_quantized and not why and not wishes.requantize:
        return kept(name, source, "exact: its codes are repacked"), False
    if stored in _HALF_TYPES:
        return kept(name, source, "16 bits, as stored"), True
    reason = f"decoded: {why}" if why else "--requantize" if source.is_quantized else "16 bits by default"
    return planned(name, source, half, reason), True


def _scales(weight: PlannedTensor) -> Iterator[PlannedTensor]:
    packing = weight.source.packing
    if weight.copied and packing:
        for suffix, values in zip(SCALE_SUFFIXES, (packing.scale, packing.input_scale), strict=True):
            name = weight.name.removesuffix(".weight") + suffix
            if values is not None and not name.endswith("ffn_gate_up_exps.input_scale"):  # llama.cpp refuses that one
                yield kept(name, constant(weight.source.origin, values), "a scale of its weight")
