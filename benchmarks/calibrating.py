"""Calibration and transforms against llama-quantize with an importance matrix, judged on held-out texts."""

import sys
from collections.abc import Collection
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import inputs, quality
from benchmarks.judge import judge_digest
from benchmarks.measure import OUT, THREADS, chosen, ours, row
from benchmarks.quality import Judged, Matrix, file_row, heading, our_file, their_mix
from benchmarks.stored import load, product_digest
from benchmarks.texts import technical_text

# For each of llama-quantize's mixes and each --transform, the share of that file's divergence that ours may have.
Targets = dict[str, dict[str, float | None]]

SMALL: Targets = {"q4_0": {"none": 0.65, "auto": None}}
EXPERTS: Targets = {"q3_k_m": {"none": 0.45, "auto": 0.42}}
LARGE: Targets = {
    "q6_k": {"none": 0.8, "auto": 0.4},
    "q4_k_m": {"none": 0.65, "auto": 0.5},
    "q3_k_m": {"none": 0.6, "auto": 0.5},
    "iq2_m": {"none": 0.7, "auto": 0.6},
}
SIDES = ("llama.cpp", "none", "auto")  # the first runs neither of ours
SHARED = "shared"  # the part that makes all our files in one pass
TRANSFORMED_MIXES, TRANSFORMS = ("q4_k_m", "q3_k_m"), ("scale", "auto")
NARROW_TYPES = ("q4_0", "q3_k")  # the second fits only the 135M's ffn_down, where GPTQ carries over least
_MOST_CORE_MINUTES = 12
_PLOT = Path(__file__).parents[1] / "docs/calibration.png"


def calibrate(*parts: str) -> None:
    _ladders("135M", SMALL, parts)


def calibrate_experts(*parts: str) -> None:
    _ladders("MoE", EXPERTS, parts)


def calibrate_large(*parts: str) -> None:
    _ladders("1.7B", LARGE, parts)


def _ladders(model: str, targets: Targets, parts: Collection[str]) -> None:
    """Ours may spend the bytes of llama-quantize's file."""
    heading()
    matrix = quality.broad_matrix(model)
    theirs = {kind: their_mix(model, kind, matrix) for kind in chosen(targets, parts)}
    transforms = [it for it in chosen(SIDES, parts) if it != SIDES[0]]
    shared = _in_one_pass(model, theirs, transforms) if SHARED in parts else {}
    for kind, other in theirs.items():
        file_row(f"{model} {kind.upper()}, llama-quantize", other)
        options = "--calibrate", "builtin", "--chunks", quality.CALIBRATION_CHUNKS, "--target-size", other.size
        for transform in transforms:
            work, name = f"{model} {kind.upper()}, {_label(transform)}", _name(kind, transform)
            mine = shared.get(name) or our_file(model, name, *options, *_flags(transform), verify=True)
            ratio, target = mine.over(other), targets[kind][transform]
            met = mine.size <= other.size and ratio.value <= target if target else None
            file_row(work, mine, ratio, f"≤ {target}" if target else "", met)
            if not shared:
                _time_row(work, mine, matrix, other)
            _verify_row(work, mine)


def _in_one_pass(model: str, theirs: dict[str, Judged], transforms: list[str]) -> dict[str, Judged]:
    """Far sooner than one by one, but no file has a time of its own."""
    keys = {"calibrate": "builtin", "chunks": quality.CALIBRATION_CHUNKS}
    files = {
        _name(kind, transform): keys | {"target_size": other.size, "transform": transform}
        for kind, other in theirs.items()
        for transform in transforms
    }
    return quality.our_release(model, files)


def _name(kind: str, transform: str) -> str:
    return f"{kind}-builtin-{transform}"


def _flags(transform: str) -> tuple[str, ...]:
    return () if transform == "none" else ("--transform", transform)


def _label(transform: str) -> str:
    return " ".join(("--calibrate builtin", *_flags(transform)))


def _time_row(work: str, mine: Judged, matrix: Matrix, theirs: Judged) -> None:
    share = mine.run.seconds / (matrix.run.seconds + theirs.run.seconds)
    steps = f"llama-imatrix {matrix.run}{matrix.reuse}", f"llama-quantize {theirs.run}{theirs.reuse}"
    row(f"{work}: time", f"{mine.run}{mine.reuse}", *steps, f"{share:.2f}", "≤ 1", met=share <= 1)
    if work == f"1.7B Q4_K_M, {_label('none')}":
        minutes = mine.run.seconds * THREADS / 60
        row(f"{work}: core-minutes", f"{minutes:.1f}", f"≤ {_MOST_CORE_MINUTES}", met=minutes <= _MOST_CORE_MINUTES)


def _verify_row(work: str, mine: Judged) -> None:
    row(f"{work}: gguf-verify", (mine.objection or "passed") + mine.reuse, met=not mine.objection)


def transform(*parts: str) -> None:
    """From llama.cpp's own importance matrix, with llama-quantize's types."""
    heading()
    matrix = quality.broad_matrix("1.7B")
    for kind in chosen(TRANSFORMED_MIXES, parts):
        theirs = their_mix("1.7B", kind, matrix)
        file_row(f"1.7B {kind.upper()}, llama-quantize", theirs)
        for name in chosen(TRANSFORMS, parts):
            work = f"1.7B {kind.upper()}, --imatrix --transform {name}, no torch"
            options = "--outtype", kind, "--imatrix", matrix.path, "--transform", name
            mine = our_file("1.7B", f"{kind}-imatrix-{name}", *options, verify=True, has_torch=False)
            file_row(work, mine, mine.over(theirs))
            _verify_row(work, mine)


def narrow(*parts: str) -> None:
    """GPTQ on a narrow text against an importance matrix from it. Both files are ours, so the encoders are the same."""
    heading()
    text, chunks = technical_text(), quality.CALIBRATION_CHUNKS
    matrix = quality.importance_matrix("135M", text, chunks)
    for kind in chosen(NARROW_TYPES, parts):
        work = f"135M {kind.upper()}, Python's reference"
        weighted = our_file("135M", f"{kind}-narrow-imatrix", "--outtype", kind, "--imatrix", matrix.path)
        file_row(f"{work}, --imatrix", weighted)
        mine = our_file("135M", f"{kind}-narrow", "--outtype", kind, "--calibrate", text, "--chunks", chunks)
        file_row(f"{work}, --calibrate", mine, mine.over(weighted), "the same types", mine.types == weighted.types)
        for name in mine.divergences:
            ratio = mine.over(weighted, name)
            row(f"{work}: ratio on {name}", f"{ratio:.3f}", quality.NO_WORSE, met=quality.is_no_worse(ratio))


def plot() -> None:
    """Draw what `calibrate-large` has stored, and say of each point when it was measured."""
    ladders = {"llama-quantize --imatrix": {kind: quality.their_name("1.7B", kind) for kind in LARGE}}
    ladders |= {f"hf2gguf {_label(it)}": {kind: f"1.7B-{_name(kind, it)}" for kind in LARGE} for it in SIDES[1:]}
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(title="SmolLM2-1.7B", xlabel="Size (MB)", ylabel="Mean KL divergence", yscale="log")
    axes.grid(which="both", alpha=0.3)
    axes.margins(0.12)
    for number, (label, names) in enumerate(ladders.items()):
        points = {kind: it for kind, name in names.items() if (it := _point(f"{kind.upper()}, {label}", name))}
        if points:
            axes.errorbar(*zip(*points.values(), strict=True), fmt=f"C{number}{'os^'[number]}-", capsize=3, label=label)
        if number == 0:
            for kind, point in points.items():
                axes.annotate(kind.upper(), point[:2], xytext=(6, 4), textcoords="offset points")
    if not axes.containers:
        sys.exit("There is nothing to draw. Run the group calibrate-large first.")
    axes.legend()
    figure.savefig(_PLOT)


def _point(work: str, name: str) -> tuple[float, float, float] | None:
    """The megabytes, the divergence and its error."""
    result = load(name)
    if not result or result.inputs["judge"] != judge_digest("1.7B"):
        row(work, "not measured")
        return None
    is_stale = result.inputs.get("product") not in (None, product_digest())
    file = Judged.of(result)
    row(work, f"{file.mean:.4f}", result.made + ", and the product has changed since" * is_stale)
    return file.size / 1e6, *file.mean


def runner() -> None:
    folder = inputs.smol()
    run = ours("gguf-calibrate", folder, "--text", technical_text(), "--chunks", 1, "-o", OUT, repeats=1)
    in_float32 = 2 * (folder / "model.safetensors").stat().st_size / 1e6
    row(
        "SmolLM2-1.7B in the layer runner",
        run,
        f"{run.megabytes / in_float32:.2f} of its float32 weights",
        met=run.megabytes < in_float32 / 2,
    )
