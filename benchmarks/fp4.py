"""Calibrated FP4 against plain rounding and against ModelOpt's, and what 4-bit activations add to its divergence."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import estimates, inputs, judge, modelopt, quality
from benchmarks.measure import THREADS, chosen, row
from benchmarks.quality import Judged, file_row, heading, our_file
from gguf_tools.container.parts import read_model
from gguf_tools.runtimes.precision import read_tags
from hf2gguf.measuring.prepared import prepare
from hf2gguf.opening.mapped import open_model
from hf2gguf.options import SourceOptions
from hf2gguf.verifying.file_run import file_run

MODELS = {"360m": "360M", "1.7b": "1.7B"}
OVER_PLAIN = {"none": 0.65, "scale": 0.55}  # for each --transform
OVER_MODELOPT = 0.65
A4_SHARE, OVER_ALL_W4A4 = 0.8, 0.5


def nvfp4(*parts: str) -> None:
    heading()
    for model in (MODELS[it] for it in chosen(MODELS, parts)):
        plain = our_file(model, "nvfp4", "--outtype", "nvfp4")
        file_row(f"{model} NVFP4, uncalibrated", plain)
        theirs = our_file(model, "nvfp4-modelopt", source=modelopt.default_export(model))
        file_row(f"{model} NVFP4, ModelOpt's default", theirs)
        for transform, mine in _calibrated(model, "nvfp4").items():
            work = f"{model} NVFP4, --calibrate builtin --transform {transform}"
            for name, other, target in (
                ("uncalibrated", plain, OVER_PLAIN[transform]),
                ("ModelOpt", theirs, OVER_MODELOPT),
            ):
                ratio = mine.over(other)
                file_row(f"{work}, over {name}", mine, ratio, f"≤ {target}", ratio.value <= target)
            _activation_rows(work, mine, OVER_ALL_W4A4)


def mxfp4() -> None:
    heading()
    plain = our_file("360M", "mxfp4", "--outtype", "mxfp4")
    file_row("360M MXFP4, uncalibrated", plain)
    for transform, mine in _calibrated("360M", "mxfp4").items():
        file_row(work := f"360M MXFP4, --calibrate builtin --transform {transform}", mine, mine.over(plain))
        _activation_rows(work, mine, None)


def _calibrated(model: str, kind: str) -> dict[str, Judged]:
    keys = {
        "type": kind,
        "mix": False,
        "calibrate": "builtin",
        "chunks": quality.CALIBRATION_CHUNKS,
        "a4_share": A4_SHARE,
    }
    files = {f"{kind}-builtin-{transform}": keys | {"transform": transform} for transform in OVER_PLAIN}
    return dict(zip(OVER_PLAIN, quality.our_release(model, files, _simulated).values(), strict=True))


def _simulated(model: str, path: Path) -> dict[str, judge.Divergences]:
    """No Blackwell GPU is at hand, so the product's own simulation stands in for llama.cpp."""
    file, source = read_model(path), open_model(inputs.smol(model), SourceOptions())
    run, tags = file_run(file, prepare(source, None, "cpu", None, 1, THREADS)), read_tags(file.metadata)
    chunks = judge.held_out_chunks(model)

    def logits(w4a4: list[str]) -> Iterator[torch.Tensor]:
        outputs = run.runner.outputs_in_pieces([torch.tensor([it.tokens]) for it in chunks], hook=run.rounding(w4a4))
        return (torch.cat(list(pieces), 1)[0, it.scored] for it, pieces in zip(chunks, outputs, strict=True))

    taggings = {"W4A8": [], "tagged": [name for name in run.fp4 if tags.get(name, True)], "W4A4": run.fp4}
    return {name: judge.divergences_of(model, logits(w4a4)) for name, w4a4 in taggings.items()}


def _activation_rows(work: str, file: Judged, target: float | None) -> None:
    found = {name: quality.as_arrays(each) for name, each in file.simulated.items()}
    row(f"{work}: simulated", *(f"{name} {estimates.mean(list(each.values())):.4f}" for name, each in found.items()))
    tagged, whole = ([each - found["W4A8"][text] for text, each in found[it].items()] for it in ("tagged", "W4A4"))
    ratio, work_at_share = estimates.ratio(tagged, whole), f"{work}: added with {A4_SHARE:.0%} as W4A4, over all"
    row(work_at_share, f"{ratio:.3f}", f"≤ {target}" if target else "", met=ratio.value <= target if target else None)
    row(f"{work}: gguf-verify", (file.objection or "passed") + file.reuse, met=not file.objection)
