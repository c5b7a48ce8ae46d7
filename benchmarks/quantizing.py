"""Quantization: speed, and the error of every tensor."""

from pathlib import Path

import gguf
import numpy as np

from gguf_tools.container.reader import read_gguf
from gguf_tools.gguf_sources import sources_of

from . import inputs
from .measure import MEMORY_LIMIT_MB, OUT, WORK, ours, peer_quantize, row

_THEIRS = WORK / "theirs.gguf"
_TARGETS = {"q5_k": 8, "q4_k": 8, "q6_k": 4}
_SAMPLED_ROWS = 256


def error_ratios(source: Path, first: Path, second: Path) -> list[float]:
    """For each tensor that both files quantize alike, the first's RMS error over the second's, decoded by `gguf`."""
    originals, *files = (sources_of(read_gguf(path)) for path in (source, first, second))
    ratios = []
    for name, original in originals.items():
        kind = files[0][name].packing.type
        if kind.is_quantized and kind == files[1][name].packing.type:
            starts = range(0, original.rows - 16, max(16, original.rows * 16 // _SAMPLED_ROWS))
            truth = np.concatenate([original.floats(at, at + 16) for at in starts])
            blocks = [np.concatenate([file[name].blocks(at, at + 16) for at in starts]) for file in files]
            errors = [np.linalg.norm(gguf.dequantize(it, gguf.GGMLQuantizationType(kind.id)) - truth) for it in blocks]
            ratios.append(float(errors[0] / errors[1]))
    return ratios


def quantize() -> None:
    source = inputs.smol_bf16()
    for kind, target in _TARGETS.items():
        # llama-quantize quantizes the embedding too, so both do the same work.
        run = ours("gguf-requant", "--type", kind, "--include", "token_embd", source, OUT)
        peer = peer_quantize(source, _THEIRS, kind, "--pure")
        speed, errors = peer.seconds / run.seconds, error_ratios(source, OUT, _THEIRS)
        met = speed >= target and max(errors) <= 1 and run.megabytes < MEMORY_LIMIT_MB
        row(kind.upper(), run, peer, f"{speed:.1f}x", f"error {np.mean(errors):.3f}, worst {max(errors):.3f}", met=met)
    _THEIRS.unlink()
