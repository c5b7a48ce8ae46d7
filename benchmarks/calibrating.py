"""Error feedback against llama-quantize with an importance matrix from the same text."""

from pathlib import Path

from hf2gguf.verifying.plot import draw

from . import inputs
from .judging import divergence, importance_matrix, technical_text
from .measure import OUT, WORK, ours, peer_quantize, row

_TARGET = 0.65
_PLOT = Path(__file__).parents[1] / "docs/calibration.png"


def _compare(size: str, kinds: tuple[str, ...], chunks: int, judged_chunks: int) -> dict[str, tuple[int, float, float]]:
    options = ("--outtype", ",".join(kinds), "--mix", "--calibrate", technical_text(), "--chunks", chunks)
    run = ours("hf2gguf", inputs.smol(size), WORK / "calibrated-{ftype}.gguf", *options, repeats=1)
    matrix, gathering = importance_matrix(size, chunks)
    points = {}
    for kind in kinds:
        path = WORK / f"calibrated-{kind}.gguf"
        peer = peer_quantize(inputs.smol_bf16(size), OUT, kind, "--imatrix", matrix)
        mine, theirs = ((file.stat().st_size, *divergence(size, file, judged_chunks)) for file in (path, OUT))
        figures = (f"{bytes_} bytes, {mean:.4f} ± {noise:.4f}" for bytes_, mean, noise in (mine, theirs))
        times = f"{run}", f"{gathering:.0f} s then {peer.seconds:.0f} s"
        ratio = mine[1] / theirs[1]
        row(
            f"SmolLM2-{size} {kind.upper()}",
            *figures,
            f"{ratio:.2f}",
            *times,
            met=ratio <= _TARGET and mine[0] <= theirs[0],
        )
        points |= {f"{size} {kind.upper()}, calibrated": mine, f"{size} {kind.upper()}, llama-quantize": theirs}
        path.unlink()
    return points


def calibrate() -> None:
    draw(_compare("135M", ("q4_0",), 32, 8) | _compare("360M", ("q3_k_m", "q4_k_m"), 32, 8), _PLOT)


def calibrate_large() -> None:
    _compare("1.7B", ("q4_k_m",), 8, 4)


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
