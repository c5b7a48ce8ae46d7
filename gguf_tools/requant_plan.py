"""Decide what requantizing does to each tensor and each key of a GGUF file."""

from collections.abc import Mapping, Sequence

from .codecs.coding import can_decode
from .container.reader import GgufFile
from .container.types import GgmlType
from .container.values import Kind, Metadata, scalar
from .errors import Error, some
from .gguf_sources import scale_names, sources_of, with_scale
from .matmuls import is_matmul_weight
from .patterns import layer_patterns, matching
from .plan import (
    FILE_TYPE_KEY,
    QUANTIZATION_VERSION,
    QUANTIZATION_VERSION_KEY,
    Plan,
    PlannedTensor,
    commonest_type,
    encoded,
    kept,
    misfit_reason,
)
from .precision import overridden, read_tags, write_tags
from .sources import Stored

_INTEGER_KINDS = (Kind.UINT32, Kind.INT32, Kind.UINT64, Kind.INT64)


def plan_requant(
    gguf: GgufFile,
    wanted: GgmlType | None,
    *,
    include: Sequence[str],
    keep: Sequence[str],
    keep_quantized: bool,
    prec_a4: Mapping[str, bool],
) -> Plan:
    _refuse_split(gguf)
    sources = sources_of(gguf)
    included = {name for pattern in include for name in matching("--include", pattern, sources)}
    excluded = {name for pattern in keep for name in matching("--keep", pattern, sources)}

    tensors, chosen, folded = [], [], set()
    for name, source in sources.items():
        why = "--keep" if name in excluded else _why_kept(source, name in included, keep_quantized)
        if why or wanted is None:
            tensors.append(kept(name, source, why or "no --type given"))
            continue
        reason = "--include" if name in included else "matmul weight"
        tensor = encoded(name, with_scale(source, sources), wanted, reason)
        if tensor:
            chosen.append(tensor)
            folded.update([] if tensor.copied else scale_names(source))
        tensors.append(tensor or kept(name, source, misfit_reason(source)))
    if not chosen and not prec_a4:
        raise _nothing_chosen(gguf, tensors)
    tensors = [tensor for tensor in tensors if tensor.name not in folded]

    metadata = dict(gguf.header.metadata)
    changed = [tensor for tensor in chosen if not tensor.copied]
    _retag(metadata, tensors, changed, prec_a4)
    file_type = wanted if any(tensor.type == wanted for tensor in chosen) else commonest_type(chosen or tensors)
    if changed and file_type:
        _correct_keys(metadata, file_type, changed)
    return Plan(metadata, tensors, file_type, _warnings(chosen, changed), gguf.header.version)


def _refuse_split(gguf: GgufFile) -> None:
    count = gguf.header.metadata.get("split.count")
    if count and count.decode() not in (0, 1):
        raise Error(f"{gguf.file.path} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")


def _why_kept(source: Stored, included: bool, keep_quantized: bool) -> str | None:
    if not included and not is_matmul_weight(source.origin):
        return "not a matmul weight"
    if len(source.shape) < 2 or 0 in source.shape or (len(source.shape) > 3 and not included):
        return "not a matrix"
    if keep_quantized and source.is_quantized:
        return "--keep-quantized"
    if not can_decode(source.packing.type):
        return f"{source.stored_as} cannot be decoded"
    return None


def _nothing_chosen(gguf: GgufFile, tensors: list[PlannedTensor]) -> Error:
    matrices = [tensor for tensor in tensors if len(tensor.source.shape) >= 2]
    if not matrices:
        return Error(f"{gguf.file.path} holds no matrix to quantize. Give a file with a model's weights.")
    rows = [f"{layer_patterns([tensor.name])[0]}  ({tensor.type.name}; {tensor.reason})" for tensor in matrices]
    distinct = list(dict.fromkeys(rows))
    listing = "\n  ".join(distinct[:40] + ([f"and {len(distinct) - 40} more"] if len(distinct) > 40 else []))
    return Error(
        f"No tensor of {gguf.file.path} was chosen. Choose with --include PATTERN, or relax --keep and "
        f"--keep-quantized. The candidates are:\n  {listing}"
    )


def _retag(
    metadata: Metadata, tensors: list[PlannedTensor], changed: list[PlannedTensor], overrides: Mapping[str, bool]
) -> None:
    before = read_tags(metadata)
    stale = {tensor.name for tensor in changed}
    after = overridden({name: allowed for name, allowed in before.items() if name not in stale}, overrides, tensors)
    if after != before:
        write_tags(metadata, after)


def _correct_keys(metadata: Metadata, file_type: GgmlType, changed: list[PlannedTensor]) -> None:
    """Change the keys that would now be false, and add none."""
    truths = {FILE_TYPE_KEY: file_type.file_type}
    if any(tensor.type.is_quantized for tensor in changed):
        truths[QUANTIZATION_VERSION_KEY] = QUANTIZATION_VERSION
    for key, number in truths.items():
        if key in metadata:
            kind = metadata[key].kind
            metadata[key] = scalar(kind if kind in _INTEGER_KINDS else Kind.UINT32, number)
    for key in [key for key in metadata if key.startswith("quantize.imatrix.")]:
        del metadata[key]


def _warnings(chosen: list[PlannedTensor], changed: list[PlannedTensor]) -> list[str]:
    again = [tensor.source.stored_as for tensor in changed if tensor.source.is_quantized]
    if again:
        return [
            f"Requantizing {len(again)} tensors that are already quantized ({some(sorted(set(again)))}), so the errors "
            "add up. Start from a 16-bit file if you have one, or pass --keep-quantized."
        ]
    return ["Every chosen tensor already has its type, so no weight changes."] if chosen and not changed else []
