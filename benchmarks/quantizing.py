"""Quantization: speed, the error of every tensor, and divergence in llama.cpp."""

from pathlib import Path

import gguf
import numpy as np

from benchmarks import inputs, quality
from benchmarks.measure import (
    MEMORY_LIMIT_MB,
    OUT,
    PAUSE,
    WORK,
    beside_copying,
    chosen,
    convert_hf_to_gguf,
    installed,
    llama_quantize,
    median,
    ours,
    row,
    timed,
)
from benchmarks.quality import any_importance_matrix
from gguf_tools.codecs import encodable
from gguf_tools.container.parts import read_model
from gguf_tools.planning.importance import read_importance
from gguf_tools.tensors.from_gguf import true_sources

JUDGED_MIXES = ("q6_k", "q4_k_m", "q3_k_m", "iq2_m")
JUDGED_TYPES = tuple(kind.name.lower() for kind in encodable() if kind.is_quantized)
_THEIRS = WORK / "theirs.gguf"
_TARGETS = {"q2_k": 8, "q4_k": 8, "q5_k": 8, "q6_k": 4, "q3_k": 3, "iq4_nl": 3, "iq4_xs": 3}
_NEAR_COPYING = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "nvfp4")
_SAMPLED_ROWS = 256


def error_ratios(source: Path, first: Path, second: Path, matrix: Path | None = None) -> list[float]:
    """For each tensor that both files quantize alike, the first's RMS error over the second's, decoded by `gguf`."""
    originals, *files = (true_sources(read_model(path)) for path in (source, first, second))
    sums = read_importance(matrix).sums if matrix else {}
    ratios = []
    for name, original in originals.items():
        kind = files[0][name].packing.type
        if kind.is_quantized and kind == files[1][name].packing.type:
            starts = range(0, original.rows - 16, max(16, original.rows * 16 // _SAMPLED_ROWS))
            truth = np.concatenate([original.floats(at, at + 16) for at in starts])
            weights = np.sqrt(sums[name].floats(0, 1)) if name in sums else 1
            errors = []
            for packed in (file[name] for file in files):
                blocks = np.concatenate([packed.blocks(at, at + 16) for at in starts])
                values = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)) * (packed.packing.scale or 1)
                errors.append(np.linalg.norm((values - truth) * weights))
            ratios.append(float(errors[0] / errors[1]))
    return ratios


def _arguments(kind: str) -> tuple[object, ...]:
    # llama-quantize quantizes the embedding too, so both do the same work.
    return "gguf-requant", "--type", kind, "--include", "token_embd", inputs.smol_bf16(), OUT


def _errors_of(matrix: Path | None = None) -> tuple[str, bool]:
    errors = error_ratios(inputs.smol_bf16(), OUT, _THEIRS, matrix)
    return f"error {np.mean(errors):.3f}, worst {max(errors):.3f}", max(errors) <= 1


def _compare(kind: str, target: float, matrix: Path | None = None) -> None:
    weighted = ("--imatrix", matrix) if matrix else ()
    run = ours(*_arguments(kind), *weighted)
    upstream = llama_quantize(inputs.smol_bf16(), _THEIRS, kind, "--pure", *weighted)
    speed, (errors, is_closer) = upstream.seconds / run.seconds, _errors_of(matrix)
    met = speed >= target and is_closer and run.megabytes < MEMORY_LIMIT_MB
    row(kind.upper() + ", importance matrix" * bool(matrix), run, upstream, f"{speed:.1f}x", errors, met=met)


def quantize() -> None:
    for kind, target in _TARGETS.items():
        _compare(kind, target)


def threads() -> None:
    """Two one-thread runs at once show how much of a second core the machine really gives."""
    for kind in ("q4_k", "iq4_xs"):
        *command, _ = _arguments(kind)
        both = '"$@" "$0.a" & "$@" "$0.b" && wait $! && rm "$0.a" "$0.b"'
        twins = ("sh", "-c", both, OUT, installed(str(command[0])), *command[1:], "--threads", 1)
        turns = [
            [*(ours(*command, OUT, "--threads", count, repeats=1) for count in (1, 2)), timed(*twins)] for _ in range(5)
        ]
        one, two, side_by_side = (median(list(runs)) for runs in zip(*turns, strict=True))
        ratio, ceiling = one.seconds / two.seconds, 2 * one.seconds / side_by_side.seconds
        figures = two, one, f"{ratio:.2f}x", f"two processes: {ceiling:.2f}x"
        row(f"{kind.upper()}, two threads against one", *figures, met=ratio >= 1.7)


def weighted() -> None:
    matrix = any_importance_matrix()
    for kind in ("q2_k", "q4_k", "q5_k"):
        _compare(kind, _TARGETS[kind], matrix)


def simple() -> None:
    """ggml does not search for these types' scales, so a copy is the nearer mark."""
    source = inputs.smol_bf16()
    for kind in _NEAR_COPYING:
        run, copy = beside_copying([source], *_arguments(kind), repeats=3)
        # By tensor, because it has no plain MXFP4 or NVFP4.
        upstream = llama_quantize(
            source, _THEIRS, "q8_0", "--tensor-type", f"weight={kind}", "--token-embedding-type", kind
        )
        errors, is_closer = _errors_of()
        is_fast = 3 * run.seconds <= upstream.seconds or run.seconds <= 0.5 * copy.seconds
        ratios = f"{upstream.seconds / run.seconds:.1f}x", f"{run.seconds / copy.seconds:.2f} of copying"
        row(
            kind.upper(),
            run,
            upstream,
            f"a copy: {copy}",
            *ratios,
            errors,
            met=is_fast and is_closer and run.megabytes < MEMORY_LIMIT_MB,
        )


def mixes() -> None:
    """llama.cpp converts to BF16, and then quantizes. Both must give each tensor the same type."""
    between, matrix = WORK / "between.gguf", any_importance_matrix()
    command = "hf2gguf", inputs.smol(), OUT, "--outtype", "q4_k_m"
    weighted = ours(*command, "--imatrix", matrix, pause=PAUSE)
    run, copy = beside_copying([OUT], *command)
    first = convert_hf_to_gguf(inputs.smol(), between, "--outtype", "bf16")
    second = llama_quantize(between, _THEIRS, "q4_k_m")
    between.unlink()
    kinds = [{name: it.type for name, it in read_model(path).tensors.items()} for path in (OUT, _THEIRS)]
    speed, (errors, is_closer) = (first.seconds + second.seconds) / run.seconds, _errors_of()
    met = kinds[0] == kinds[1] and speed >= 30 and is_closer
    row(
        "Checkpoint to Q4_K_M",
        run,
        f"{first} then {second}",
        f"{speed:.1f}x",
        errors,
        f"a copy of the output: {copy}",
        met=met,
    )
    slowdown = weighted.seconds / run.seconds
    row("The same with an importance matrix", weighted, f"{slowdown:.2f} times as long", met=slowdown <= 1.5)


def mix_quality(*parts: str) -> None:
    """With the same importance matrix, no mix may be worse than llama-quantize's."""
    quality.heading()
    matrix = quality.broad_matrix("1.7B")
    for kind in chosen(JUDGED_MIXES, parts):
        theirs = quality.their_mix("1.7B", kind, matrix)
        mine = quality.our_file("1.7B", f"{kind}-imatrix", "--outtype", kind, "--mix", "--imatrix", matrix.path)
        _no_worse(f"1.7B {kind.upper()}", mine, theirs)


def grid_quality(*parts: str) -> None:
    """Nor may any type. Only the 135M's ffn_down has rows that 256 divides. All else is F16, and so adds no error."""
    quality.heading()
    matrix = quality.broad_matrix("135M")
    for kind in chosen(JUDGED_TYPES, parts):
        name, options = f"ffn_down-{kind}", ("--imatrix", matrix.path, "--tensor-type", f"ffn_down={kind}")
        # llama-quantize heeds --tensor-type only if the file's own type is a quantized one.
        theirs = quality.their_file("135M", name, "q8_0", *options, "--tensor-type", "weight=f16")
        _no_worse(
            f"135M, ffn_down as {kind.upper()}", quality.our_file("135M", name, "--outtype", "f16", *options), theirs
        )


def _no_worse(work: str, mine: quality.Judged, theirs: quality.Judged) -> None:
    ratio, is_alike = mine.over(theirs), mine.types == theirs.types
    quality.file_row(f"{work}, llama-quantize", theirs)
    target = quality.NO_WORSE if is_alike else "the same types"
    quality.file_row(f"{work}, ours", mine, ratio, target, is_alike and quality.is_no_worse(ratio))
