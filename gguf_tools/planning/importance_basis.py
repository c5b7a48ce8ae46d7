"""Whether an importance matrix was measured on a transformed file or on its source. llama-imatrix does not say."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..common.arrays import Floats
from ..common.errors import Error
from ..runtimes.transform_record import PROBE_STEPS, Exponents, TransformRecord, read_record
from ..tensors.input_transform import InputTransform
from ..tensors.names import layer_of
from .importance import Importance
from .model_spec import ModelSpec

_MOST_PROBES, _PROBED_COLUMNS = 8, 1 << 14
# How much of the change that the transform makes to the probes a matrix shows. Between the two, it is refused.
_OF_THE_SOURCE, _OF_THE_FILE = 0.4, 0.7
# For a rotation with no probes: the spread of log2 importance in a block of `ffn_down`. In SmolLM2-135M it is 0.9 to
# 1.4, and 0.2 once rotated.
_FLAT, _UNEVEN = 0.4, 0.6


def probes_for(
    record: TransformRecord, spec: ModelSpec, importance: Callable[[str], Floats | None]
) -> dict[str, Exponents]:
    """The source's importance for a few weights, in different layers, where the transform changes it most."""
    found = []
    for name, weight in spec.weights.items():
        transform = record.input_transform(name, weight.source.row_length)
        # What a norm gives depends least on the text.
        is_after_norm = any(part in name for part in (".attn_q.", ".attn_qkv.", ".ffn_up", ".ffn_gate_up"))
        if transform and len(transform.scales) == 1 and (values := importance(name)) is not None and values.any():
            probe = np.clip(np.rint(PROBE_STEPS * _logs(values)), -127, 127).astype(np.int8)[None]
            change = float(np.square(_change(probe, transform)).mean())
            found += [(is_after_norm, change, name, probe)] if change else []
    probes: dict[str, Exponents] = {}
    for _, _, name, probe in sorted(found, key=lambda each: each[:2], reverse=True):
        is_full = len(probes) == _MOST_PROBES or sum(it.size for it in probes.values()) >= _PROBED_COLUMNS
        if not is_full and layer_of(name) not in map(layer_of, probes):
            probes[name] = probe
    return probes


def transforms_since(importance: Importance, spec: ModelSpec) -> dict[str, InputTransform]:
    """What has been done to the weights' columns since the matrix was measured. Raises `Error` if that is unclear."""
    if fresh := {name: weight.transform for name, weight in spec.weights.items() if weight.transform}:
        return fresh
    record = read_record(spec.metadata)
    if record is None:
        return {}
    widths = {name: weight.source.row_length for name, weight in spec.weights.items()}
    if misfits := record.misfits({name: weight.source.shape for name, weight in spec.weights.items()}):
        raise Error(f"The file's recorded transform does not fit {misfits[0]}. Convert the model again.")
    transforms = {name: it for name, width in widths.items() if (it := record.input_transform(name, width))}

    def logs_of(name: str) -> NDArray[np.float64] | None:
        values = importance.values_for(name, spec.weights[name].source) if name in transforms else None
        return _logs(values) if values is not None and values.any() else None

    probed = [
        (probe, transforms[name], own) for name, probe in record.probes.items() if (own := logs_of(name)) is not None
    ]
    if probed:
        changes = np.concatenate([_change(probe, transform) for probe, transform, _ in probed])
        shown = np.concatenate([logs - probe[0] / PROBE_STEPS for probe, _, logs in probed])
        share = shown @ changes / max(changes @ changes, 1e-9)
        is_of_source, is_of_file = share < _OF_THE_SOURCE, share > _OF_THE_FILE
    elif record.folding:
        size = record.folding.rotation.block_size
        every = [own for name in record.folding.weights if ".ffn_down" in name and (own := logs_of(name)) is not None]
        spread = np.median([logs.reshape(-1, size).std(1).mean() for logs in every]) if every else np.nan
        is_of_source, is_of_file = spread > _UNEVEN, spread < _FLAT
    else:
        is_of_source = is_of_file = False
    if not (is_of_source or is_of_file):
        raise Error(
            f"The file's weights are transformed, and {importance.file_name} does not show whether it was measured "
            "before or after that. Quantize the untransformed model with its own matrix, or use --calibrate builtin."
        )
    return transforms if is_of_source else {}


def _logs(values: Floats) -> NDArray[np.float64]:
    """log2 of each column's importance over that of a typical one, for all experts together."""
    sums = values.sum(0, dtype=np.float64)
    logs = np.log2(np.where(sums > 0, sums, np.median(sums[sums > 0])))
    return np.asarray(logs - np.median(logs))


def _change(probe: Exponents, transform: InputTransform) -> NDArray[np.float64]:
    """What the transform adds to `_logs`, less its mean. A rotation gives each column about the mean of its block."""
    before = probe[0] / PROBE_STEPS
    scaled = np.exp2(before) / np.square(transform.scales[0])
    change = np.log2(scaled.reshape(-1, transform.block_size).mean(1)).repeat(transform.block_size) - before
    return np.asarray(np.round(change - change.mean(), 6))
