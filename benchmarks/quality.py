"""Make a file with llama.cpp's tools or with ours, and judge it. Only the figures are kept."""

import contextlib
import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self
from unittest import mock

import numpy as np

from benchmarks import estimates, inputs, judge
from benchmarks.estimates import Estimate
from benchmarks.measure import THREADS, WORK, Run, installed, llama_cpp_tool, llama_quantize, ours, row, timed
from benchmarks.stored import Stored, digest, forget, product_digest, stored
from benchmarks.texts import broad_text, technical_text
from gguf_tools.container.parts import read_model

CALIBRATION_CHUNKS = 24  # for llama-imatrix and for us
NO_WORSE = "≤ 1 + 2 errors"
_VERIFIED_CHUNKS = 1

Simulate = Callable[[str, Path], dict[str, judge.Divergences]]  # is given the model and the file


@dataclass(frozen=True)
class Matrix:
    path: Path
    run: Run
    reuse: str


@dataclass(frozen=True)
class Judged:
    size: int
    types: str  # a digest of every weight's type
    run: Run
    divergences: dict[str, np.ndarray]
    objection: str | None  # what gguf-verify said, if it was run and did not pass the file
    reuse: str
    simulated: dict[str, judge.Divergences] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Stored) -> Self:
        divergences = as_arrays(result.figures["divergences"])
        run = Run(*result.figures["run"])
        return cls(**result.figures | {"run": run, "divergences": divergences}, reuse=_reuse(result))

    @property
    def mean(self) -> Estimate:
        return estimates.mean(list(self.divergences.values()))

    def over(self, other: "Judged", *texts: str) -> Estimate:
        """The ratio of the divergences on these texts, or else on all."""
        first, second = ([it.divergences[text] for text in texts or self.divergences] for it in (self, other))
        return estimates.ratio(first, second)

    def __str__(self) -> str:
        means = [*(estimates.mean([each]) for each in self.divergences.values()), self.mean]
        digits = max(4, 2 - math.floor(math.log10(self.mean.value)))
        return " | ".join([f"{self.size:,}", *(f"{mean:.{digits}f}" for mean in means)])


def as_arrays(divergences: judge.Divergences) -> dict[str, np.ndarray]:
    return {text: np.array(each) for text, each in divergences.items()}


def _reuse(result: Stored) -> str:
    return f" (reused from {result.made})" if result.is_reused else ""


def is_no_worse(ratio: Estimate) -> bool:
    """Within two standard errors. Of many equally good types, one in six would lie further off than one."""
    return ratio.value <= 1 + 2 * ratio.error


def heading() -> None:
    row("File", "Bytes", "News", "C++", "German", "Chats", "Mean KL divergence", "Ratio", "Target", "Time")


def file_row(work: str, file: Judged, ratio: Estimate | None = None, target: str = "", met: bool | None = None) -> None:
    row(work, file, f"{ratio:.3f}" if ratio else "", target, f"{file.run}{file.reuse}", met=met)


def importance_matrix(model: str, text: Path, chunks: int) -> Matrix:
    name = f"imatrix-{model}-{text.stem}-{chunks}"
    path = WORK / f"{name}.gguf"

    def measure() -> dict[str, Any]:
        sample = "-f", text, "--parse-special", "-c", judge.CONTEXT, "--chunks", chunks
        command = llama_cpp_tool("llama-imatrix"), "-m", inputs.smol_bf16(model), *sample, "-t", THREADS, "--no-ppl"
        unfinished = path.with_name(f"partial-{path.name}")  # it saves as it goes
        run = timed(*command, "-o", unfinished, memory="RssAnon")
        unfinished.replace(path)
        return {"run": astuple(run)}

    if not path.exists():
        forget(name)
    result = stored(name, {"model": inputs.smol(model).name, "text": digest(text)}, measure)
    return Matrix(path, Run(*result.figures["run"]), _reuse(result))


def broad_matrix(model: str) -> Matrix:
    return importance_matrix(model, broad_text(model), CALIBRATION_CHUNKS)


def any_importance_matrix() -> Path:
    """One for the 1.7B, for work whose time does not depend on how good it is."""
    return importance_matrix("1.7B", technical_text(), chunks=2).path


def their_file(model: str, name: str, kind: str, *options: object) -> Judged:
    def make(out: Path) -> Run:
        return llama_quantize(inputs.smol_bf16(model), out, kind, *options)

    return _judged(model, their_name(model, name), {"options": digest(kind, *options)}, make, verify=False)


def their_mix(model: str, kind: str, matrix: Matrix) -> Judged:
    """Several groups compare with this file."""
    return their_file(model, kind, kind, "--imatrix", matrix.path)


def their_name(model: str, name: str) -> str:
    return f"{model}-{name}-llama-quantize"


def our_file(
    model: str, name: str, *options: object, verify: bool = False, has_torch: bool = True, source: Path | None = None
) -> Judged:
    """`source` is another producer's export of the model."""

    def make(out: Path) -> Run:
        with contextlib.nullcontext() if has_torch else _without_torch():
            return ours("hf2gguf", source or inputs.smol(model), out, *options, repeats=1, out=out)

    made_from = {"options": digest(*options, verify, has_torch), "product": product_digest()}
    return _judged(model, f"{model}-{name}", made_from, make, verify=verify)


def our_release(
    model: str, files: Mapping[str, Mapping[str, object]], simulate: Simulate | None = None
) -> dict[str, Judged]:
    """Files that gguf-publish makes in one pass, each from its keys in a recipe. Each has the time of all."""
    folder, made_from = WORK / f"release-{model}", {"options": digest(files), "product": product_digest()}

    @cache
    def publish() -> Run:
        recipe = ["schema_version = 3", "[[model]]"]
        recipe += _as_toml({"source": str(inputs.smol(model)), "name": "Model", "verify": "none"})
        for name, keys in files.items():
            recipe += ["[[model.types]]", *_as_toml({"label": name, **keys})]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "recipe.toml").write_text("\n".join(recipe))
        return timed(installed("gguf-publish"), folder / "recipe.toml", "--out", folder, "--no-upload")

    def make(name: str, out: Path) -> Run:
        run = publish()
        (folder / f"Model-GGUF/Model-{name}.gguf").replace(out)
        return run

    return {
        name: _judged(model, f"{model}-{name}", made_from, partial(make, name), verify=True, simulate=simulate)
        for name in files
    }


def _as_toml(keys: Mapping[str, object]) -> list[str]:
    return [f"{key} = {json.dumps(value)}" for key, value in keys.items()]


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Commands started meanwhile can import neither torch nor transformers, as if the extra were not installed."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PYTHONPATH=folder):
        Path(folder, "sitecustomize.py").write_text("import sys\nsys.modules.update(torch=None, transformers=None)\n")
        yield


def _judged(
    model: str,
    name: str,
    made_from: dict[str, Any],
    make: Callable[[Path], Run],
    *,
    verify: bool,
    simulate: Simulate | None = None,
) -> Judged:
    def measure() -> dict[str, Any]:
        out = WORK / f"{name}.gguf"
        judge.reference(model)  # so that it cannot fail after the long work
        figures = {
            "run": astuple(make(out)),
            "size": out.stat().st_size,
            "types": _types_digest(out),
            "divergences": judge.divergences(model, out),
            "objection": _objection(model, out) if verify else None,
            "simulated": simulate(model, out) if simulate else {},
        }
        if not figures["objection"]:  # or else it stays, to be looked into
            out.unlink()
            out.with_suffix(".types.txt").unlink(missing_ok=True)
        return figures

    return Judged.of(stored(name, made_from | {"judge": judge.judge_digest(model)}, measure))


def _types_digest(path: Path) -> str:
    """Only of the weights, since our NVFP4 has a tensor for each global scale."""
    return digest(
        sorted((name, it.type.name) for name, it in read_model(path).tensors.items() if name.endswith(".weight"))
    )


def _objection(model: str, path: Path) -> str | None:
    command = installed("gguf-verify"), inputs.smol(model), path, "--chunks", _VERIFIED_CHUNKS
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return f"exit code {done.returncode}: {' '.join(done.stdout.split())[-600:]}" if done.returncode else None
