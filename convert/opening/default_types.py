"""The type of each tensor of a converted model when no type is asked for, and which tensors may get another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import some
from gguf_tools.container import types
from gguf_tools.container.types import GgmlType
from gguf_tools.container.values import Metadata, natural
from gguf_tools.planning.model_spec import ModelSpec, Weight
from gguf_tools.planning.plan import (
    FILE_TYPE_KEY,
    QUANTIZATION_VERSION,
    QUANTIZATION_VERSION_KEY,
    PlannedTensor,
    commonest_type,
    kept,
    planned,
    weight_only_tags,
)
from gguf_tools.planning.reasons import Action, Cause, Reason
from gguf_tools.runtimes.architectures import architecture_of
from gguf_tools.runtimes.mtp import is_in_mtp_layer
from gguf_tools.runtimes.precision import write_tags
from gguf_tools.tensors.names import KV_SCALE_SUFFIXES, SCALE_SUFFIXES, is_refused_scale, scale_name
from gguf_tools.tensors.sources import Source, constant

from ..mapping.builder import Mapped, Role
from ..options import PackedOptions


def typed_spec(
    metadata: Metadata, mapped: Mapping[str, Mapped], warnings: list[Diagnostic], options: PackedOptions
) -> ModelSpec:
    """The file that mapped tensors become if no type is asked for: 16-bit floats, and packed weights as they are."""
    warnings, metadata = list(warnings), dict(metadata)
    tensors, weights = default_types(metadata, mapped, options, warnings)
    quantized = commonest_type(tensor for tensor in tensors if tensor.type.is_quantized)
    kind = quantized or commonest_type(t for t in tensors if t.name in weights and not weights[t.name].is_kernel)
    if kind and kind.file_type is not None:
        metadata[FILE_TYPE_KEY] = natural(kind.file_type)
    metadata[QUANTIZATION_VERSION_KEY] = natural(QUANTIZATION_VERSION)
    write_tags(metadata, weight_only_tags(tensors))
    return ModelSpec(metadata, tensors, weights, warnings)


def default_types(
    metadata: Metadata, mapped: Mapping[str, Mapped], options: PackedOptions, warnings: list[Diagnostic]
) -> tuple[list[PlannedTensor], dict[str, Weight]]:
    """Every tensor in order, with the scales of packed weights added, and those that are weights by name."""
    half = half_type(each.source for each in mapped.values())
    tensors, weights = [], {}
    decoded: dict[str, list[str]] = defaultdict(list)
    for name, each in mapped.items():
        source = each.source
        if each.role == Role.INDICES:
            tensors.append(kept(name, source, Reason(Cause.INDICES)))
            continue
        if each.role == Role.FLOAT:
            if not (options.fp8_as_q8 and name.endswith(KV_SCALE_SUFFIXES)):
                reason = Reason(Cause.READ_AS_F32)
                tensors.append(PlannedTensor(name, source, types.F32, Action.KEPT, reason, copied=False))
            continue
        if each.role == Role.KERNEL:
            kind = types.F16 if half == types.F16 else types.F32
            tensors.append(
                planned(name, source, kind, Reason(Cause.DEFAULT_16_BITS if kind == half else Cause.READ_AS_F32))
            )
            weights[name] = Weight(source, is_kernel=True)
            continue
        why_decoded = _why_decoded(name, source, metadata)
        tensor = _default(name, source, why_decoded, options, half)
        scales = [] if is_in_mtp_layer(metadata, name) else list(_scales(tensor))
        tensors += [tensor, *scales]
        follows = options.requantize or not (tensor.type.is_quantized or _is_fp8_as_q8(source, options))
        weights[name] = Weight(source, tuple(scale.name for scale in scales), follows_type=follows, follows_mix=follows)
        if why_decoded and follows and not options.requantize:
            decoded[why_decoded].append(name)
    warnings += [note("decoded", names[0], f"Decoded {some(names, 3)}: {why}.") for why, names in decoded.items()]
    return tensors, weights


def half_type(sources: Iterable[Source]) -> GgmlType:
    """The 16-bit type that the checkpoint uses most; F16 if it uses neither."""
    stored = Counter(source.packing.type for source in sources if source.packing)
    return types.BF16 if stored[types.BF16] > stored[types.F16] else types.F16


def _why_decoded(name: str, source: Source, metadata: Metadata) -> str | None:
    has_scale = source.packing is not None and source.packing.scale is not None
    if has_scale and is_in_mtp_layer(metadata, name):
        return str(Reason(Cause.MTP_SCALE))
    if has_scale and not architecture_of(metadata).applies_scale(name):
        return "llama.cpp applies no scale to this tensor, so the scale is folded in"
    return source.why_decoded


def _is_fp8_as_q8(source: Source, options: PackedOptions) -> bool:
    return options.fp8_as_q8 and types.F8_E4M3.name in source.stored_as


def _default(
    name: str, source: Source, why_decoded: str | None, options: PackedOptions, half: GgmlType
) -> PlannedTensor:
    if _is_fp8_as_q8(source, options):
        fits = source.row_length % types.Q8_0.block == 0
        return planned(name, source, types.Q8_0 if fits else half, Reason(Cause.OPTION, ("--fp8-as-q8",)))
    if source.packing and source.packing.type in (types.BF16, types.F16):
        return kept(name, source, Reason(Cause.STORED_IN_16_BITS))
    if why_decoded:
        return planned(name, source, half, Reason(Cause.DECODED, (why_decoded,)))
    if not source.is_quantized:
        return planned(name, source, half, Reason(Cause.DEFAULT_16_BITS))
    if options.requantize:
        return planned(name, source, half, Reason(Cause.OPTION, ("--requantize",)))
    return kept(name, source, Reason(Cause.REPACKED))


def _scales(weight: PlannedTensor) -> Iterator[PlannedTensor]:
    packing = weight.source.packing
    if not weight.copied or packing is None:
        return
    for suffix, values in zip(SCALE_SUFFIXES, (packing.scale, packing.input_scale), strict=True):
        name = scale_name(weight.name, suffix)
        if values is not None and not is_refused_scale(name):
            yield kept(name, constant(weight.source.origin, values), Reason(Cause.SCALE))
