"""Verify GGUF files against their source, as gguf-verify does."""

import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from annotated_types import Ge

from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.common.records import readable
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.options import PathLike, Progress
from gguf_tools.options.keywords import Count, Paths, Texts
from gguf_tools.options.validation import validated
from gguf_tools.options.values import as_paths, one_or_several
from gguf_tools.runtimes.installed import runtimes_in
from gguf_tools.storage.inputs import InputFile

from ..checkpoint.folder import Folder
from ..opening.loading import open_with_base
from ..opening.mapped import open_model
from ..options import SourceOptions
from ..reports import FileVerdict, VerifyReport, distinct_names
from .adapter import AdapterFindings, check_adapter_request, examine_adapter, open_adapted
from .behaviour.inputs import further_inputs
from .behaviour.side_files import with_side_behaviour
from .diffusion import is_diffusion, verify_diffusion_files
from .preflight import check_outputs, check_request, outputs_of
from .reference import Sample, SourceReference, from_checkpoint, from_gguf, original_of
from .side_files import verify_side_files
from .text_model import examine_model
from .verdicts import Demands, verdict_on
from .vocabulary import chosen_pre_tokenizer, expected_of

_DEFAULT_CHUNKS = 8


@validated
def verify(
    source: PathLike,
    files: Paths,
    *,
    revision: str | None = None,
    base: PathLike | None = None,
    base_revision: str | None = None,
    remote: bool = False,
    architecture: str | None = None,
    mistral_format: bool = False,
    lora: PathLike | None = None,
    text: PathLike | None = None,
    chunks: Count | None = None,
    context: Annotated[int, Ge(2)] | None = None,
    max_kld: Annotated[float, Ge(0)] | None = None,
    accept: Texts = (),
    runtime: Paths = (),
    exact_only: bool = False,
    activations: bool = False,
    suggest_tags: bool = True,
    plot: PathLike | None = None,
    device: str = "auto",
    threads: Count | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Run GGUF files in llama.cpp, and compare each with its source: a checkpoint, or another GGUF file.

    The arguments are the options of `gguf-verify`. A bad file gives a report that has not `passed`; `Error` is raised
    if the source cannot be run. `accept` has globs for the tensors and keys that were changed on purpose.
    A projector is compared with the source's towers, and an MTP head with its MTP layers.
    A diffusion model takes one denoising step in diffusers.
    With `lora`, an adapter's GGUF file, the source is that PEFT adapter and the files are its base.
    `runtime` has folders with a `llama-server` or an `ollama`, in each of which the files must behave as the source.
    `exact_only` compares keys, tensors and the tokenizer, and runs neither the source nor the files.
    `activations` simulates W4A4; without `suggest_tags`, that takes no backward pass and writes no file.
    `progress` is called with the source's layers done and their number.
    """
    started = time.perf_counter()
    paths = [InputFile.at(file).path for file in as_paths(files)]
    if not paths:
        raise Error("files is empty. Give one GGUF file or more.")
    if exact_only and (max_kld is not None or text or plot or activations or runtime):
        raise Error(
            "--exact-only runs no text. Leave it out, or else --max-kld, --text, --plot, --activations and --runtime."
        )
    if plot:
        _require_plottable(plot)
    runtimes = runtimes_in(as_paths(runtime))
    further = further_inputs if runtimes else None
    sample = Sample(text, context, chunks or _DEFAULT_CHUNKS, device, threads, not exact_only, further)
    demands = Demands(max_kld, one_or_several(accept), threads, exact_only, activations, suggest_tags, runtimes)
    opening = SourceOptions(revision=revision, base=base, base_revision=base_revision, remote=remote)
    opening = opening.replace(architecture=architecture, mistral_format=mistral_format)
    adapter_paths = [] if lora is None else [InputFile.at(Path(lora)).path]
    writes_tags, has_lora = activations and suggest_tags, bool(adapter_paths)
    if has_lora:
        check_adapter_request(source, activations)
    outputs = outputs_of(paths, plot, writes_tags=writes_tags)
    check_request(source, sample, outputs, writes_tags=writes_tags)
    opened = _open(source, opening, adapter_apart=has_lora)
    if not has_lora and is_diffusion(opened):
        if text or plot or activations or runtime:
            raise Error("A diffusion model runs on noise. Leave out --text, --plot, --activations and --runtime.")
        return _report(source, verify_diffusion_files(opened, paths, demands), "cpu", 0, exact_only, started)
    check_outputs(opened, opening, paths + adapter_paths, sample, outputs, adapter_apart=has_lora)
    verdicts: dict[Path, FileVerdict] = {}
    device, tokens = "cpu", 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not has_lora:
            verdicts |= verify_side_files(opened, opening, paths, demands, folder)
        if models := [path for path in paths if path not in verdicts]:
            reference, adapter = _reference(opened, opening, models, adapter_paths, sample, folder, progress)
            examine = partial(examine_model, reference, expected_of(reference), demands, adapter)
            verdicts |= {path: verdict_on(path, examine, demands) for path in models}
            device = reference.prepared.runner.device.label if reference.prepared else device
            tokens = sum(map(len, reference.chunks))
    text_models = sorted((path for path in models if verdicts[path].divergence), key=lambda it: verdicts[it].size_bytes)
    for path in [path for path in verdicts if runtimes and path not in models]:
        verdicts[path] = with_side_behaviour(verdicts[path], path, text_models, runtimes, demands.accept, threads)
    in_order = [verdicts[path] for path in paths]
    if plot:
        _plot(in_order, Path(plot))
    return _report(source, in_order, device, tokens, exact_only, started)


def _open(source: PathLike, opening: SourceOptions, *, adapter_apart: bool) -> Folder | GgufModel:
    if Path(source).is_file() and Path(source).suffix != ".safetensors":
        return read_model(Path(source))
    return open_with_base(source, opening, adapter_apart=adapter_apart)


def _report(
    source: PathLike, verdicts: list[FileVerdict], device: str, tokens: int, exact_only: bool, started: float
) -> VerifyReport:
    return VerifyReport(
        source=readable(os.fspath(source)),
        passed=all(verdict.passed for verdict in verdicts),
        device=device,
        tokens=tokens,
        exact_only=exact_only,
        files=verdicts,
        seconds=round(time.perf_counter() - started, 3),
    )


def _reference(
    source: Folder | GgufModel,
    opening: SourceOptions,
    models: list[Path],
    adapters: list[Path],
    sample: Sample,
    folder: Path,
    progress: Progress | None,
) -> tuple[SourceReference, AdapterFindings | None]:
    """Run the source. If it is an adapter, also compare the adapter's file with it."""
    if isinstance(source, GgufModel):
        return from_gguf(source, sample, folder), None
    if adapters:
        adapted = open_adapted(source, opening)
        findings = examine_adapter(adapters[0], adapted, models, sample.threads)
        reference = from_checkpoint(adapted.merged, sample, folder, progress)
        return replace(reference, original=original_of(adapted.base)), findings
    model = open_model(source, opening, chosen_pre_tokenizer(models))
    return from_checkpoint(model, sample, folder, progress), None


def _require_plottable(plot: PathLike) -> None:
    require_extra("verify", "matplotlib")
    if Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"The plot {plot} must be a .png, .svg or .pdf file.")


def _plot(verdicts: list[FileVerdict], path: Path) -> None:
    log_step("Drawing %s", path)
    from .plot import draw, draw_activations  # matplotlib is slow to import

    labels = [name.removesuffix(".gguf") for name in distinct_names([each.file for each in verdicts])]
    points, studies = {}, {}
    for verdict, label in zip(verdicts, labels, strict=True):
        if divergence := verdict.divergence:
            points[label] = verdict.size_bytes, divergence.mean_kld, divergence.mean_kld_error
        if verdict.activations:
            studies[label] = verdict.activations
    if studies:
        draw_activations(studies, path)
    else:
        draw(points, path)
