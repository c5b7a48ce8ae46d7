"""Error feedback against llama-quantize with an importance matrix from the same text."""

from pathlib import Path

from hf2gguf.verifying.plot import draw

from . import inputs
from .judging import divergence, importance_matrix, technical_text
from .measure import OUT, WORK, ours, peer_quantize, row

_TARGETS = {"135M": 0.65, "360M": 0.65, "1.7B": 1.0}  # of the peer's divergence
_JUDGED_CHUNKS = {"135M": 8, "360M": 8, "1.7B": 4}
_PLOT = Path(__file__).parents[1] / "docs/calibration.png"


Point = tuple[int, float, float]  # bytes, the mean KL divergence, and its error


def _judged(size: str, path: Path) -> Point:
    return path.stat().st_size, *divergence(size, path, _JUDGED_CHUNKS[size])


def _text(point: Point) -> str:
    return f"{point[0]} bytes, {point[1]:.4f} ± {point[2]:.4f}"


def _compare(size: str, kinds: tuple[str, ...], chunks: int, *, same_types: bool) -> dict[str, Point]:
    """Ours gets the peer's bytes to spend. With `same_types`, error feedback is also measured alone."""
    source, calibration = inputs.smol(size), ("--calibrate", technical_text(), "--chunks", chunks)
    if same_types:
        mixes = ("--outtype", ",".join(kinds), "--mix")
        mixing = ours("hf2gguf", source, WORK / "calibrated-{ftype}.gguf", *mixes, *calibration, repeats=1)
    matrix, gathering = importance_matrix(size, chunks)
    points = {}
    for kind in kinds:
        label, peer = f"{size} {kind.upper()}", peer_quantize(inputs.smol_bf16(size), OUT, kind, "--imatrix", matrix)
        points[f"{label}, llama-quantize"] = theirs = _judged(size, OUT)
        row(f"{label}, llama-quantize", _text(theirs), "", f"{gathering:.0f} s then {peer.seconds:.0f} s")
        if same_types:
            points[f"{label}, --calibrate"] = mine = _judged(size, path := WORK / f"calibrated-{kind}.gguf")
            row(f"{label}, --calibrate", _text(mine), f"{mine[1] / theirs[1]:.2f}", mixing)
            path.unlink()
        run = ours("hf2gguf", source, OUT, "--target-size", theirs[0], *calibration, repeats=1)
        points[f"{label}, and --target-size"] = mine = _judged(size, OUT)
        met = mine[1] <= _TARGETS[size] * theirs[1] and mine[0] <= theirs[0]
        row(f"{label}, and --target-size", _text(mine), f"{mine[1] / theirs[1]:.2f}", run, met=met)
    return points


def calibrate() -> None:
    small = _compare("135M", ("q4_0",), 32, same_types=True)
    draw(small | _compare("360M", ("q3_k_m", "q4_k_m"), 32, same_types=True), _PLOT)


def calibrate_large() -> None:
    _compare("1.7B", ("q4_k_m",), 32, same_types=False)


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
