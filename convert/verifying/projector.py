"""Examine a projector: its keys and tensors, and the embeddings that libmtmd computes of an image or an audio clip."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import Keys, TokenType

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.options import KeyOptions
from gguf_tools.planning.build_plan import build_plan
from gguf_tools.planning.plan import Plan
from gguf_tools.runtimes.architectures import NAME_KEY, hyperparameter
from gguf_tools.runtimes.projectors import StoredTower, towers_of
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.write_plan import write_plans

from ..child_process import RuntimeFailure, in_child
from ..mapping.towers.probes import AudioProbe, ImageProbe, Probe
from ..opening.default_types import typed_spec
from ..opening.loading import Checkpoint
from ..opening.mapped import map_model
from ..opening.projector import MappedProjector, map_projector
from ..options import MappingOptions, PackedOptions
from . import mtmd
from .contents import contents_of_file, contents_of_source
from .differences import declared, minor
from .limit import usual_limit
from .samples import medium_for, ordinary, patch_size_of
from .structure import ExpectedFile, compare_structure
from .verdicts import Demands, Evidence

# Between two GGUF files any size will do, since libmtmd prepares the input for both.
_PATCHES_TO_A_SIDE = 24
_ANY_AUDIO = AudioProbe(48_000, 16_000)
_NOT_RUN = note(
    "not-run",
    "clip.projector_type",
    "This projector runs only with its text model, so it was not run. Give the checkpoint as the source.",
)
_NOT_RESIZED = note(
    "not-resized",
    "vision",
    "This model's image processor needs torchvision, so the image had a size that needs no resizing. Install "
    "torchvision to compare the resizing too.",
)


@dataclass(frozen=True)
class TowerSample:
    """An input, and the source's embeddings of it."""

    medium: Bytes | Floats
    expected: Floats
    shows: tuple[str, ...] = ()  # the declared differences that it may show; if any, its error has no limit


@dataclass(frozen=True)
class Towers:
    """What a right projector holds, and what it gives. There are no `trials` if it cannot be run."""

    original: ExpectedFile
    diagnostics: list[Diagnostic] = field(default_factory=list)  # those of converting the source
    text_model: Path | None = None
    trials: list[TowerSample] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)  # what the trials leave out


def from_checkpoint(checkpoint: Checkpoint, folder: Path) -> Towers:
    """Run a checkpoint's towers in transformers. Raises `Error` if they cannot be run.

    Each tower gets an ordinary input, through the unaltered source. If that has declared differences, the tower also
    gets a probe that allows for just those, and the limit applies to that one.
    """
    require_extra("verify", "torch", "transformers", "PIL")
    from ..running.towers import can_resize, load_towers, tower_embeddings

    mapped = map_projector(checkpoint, MappingOptions())
    log_step("Running the source's towers in transformers")
    assert mapped.model.weights
    model = load_towers(checkpoint.whole_config, mapped.model.weights)

    def trial(probe: Probe, shows: tuple[str, ...] = ()) -> TowerSample:
        medium = medium_for(probe)
        return TowerSample(medium, tower_embeddings(model, checkpoint.folder, probe, medium), shows)

    trials, warnings = [], []
    for probe in mapped.model.probes:
        if isinstance(probe, ImageProbe) and not can_resize(probe):
            warnings.append(_NOT_RESIZED)
            trials.append(trial(mapped.model.at_its_size(probe)))
            continue
        unaltered = ordinary(probe, hyperparameter(mapped.metadata, "vision.patch_size"))
        trials.append(trial(allowing := mapped.model.allowing_for_differences(unaltered)))
        if allowing != unaltered:
            trials.append(trial(unaltered, tuple(mapped.model.allowances[type(probe)])))
    if not all(np.isfinite(each.expected).all() for each in trials):
        raise Error("The source's towers give NaN or infinity in transformers. Download or export it again.")
    is_streamed = mtmd.only_streams(mapped.metadata)
    text_model = _write_text_model(checkpoint, folder) if is_streamed else _write_vocabulary(mapped.metadata, folder)
    return Towers(_original_of(mapped), mapped.warnings, text_model, trials, warnings)


def from_gguf(source: GgufModel, folder: Path, threads: int | None) -> Towers:
    """Run another projector in libmtmd. Raises `Error` if it cannot be run."""
    original = ExpectedFile(source.metadata, contents_of_file(source))
    if mtmd.only_streams(source.metadata):
        return Towers(original, warnings=[_NOT_RUN])
    vocabulary = _write_vocabulary(source.metadata, folder)
    media = [medium_for(_any_input(tower)) for tower in towers_of(source.metadata, source.tensors)]
    try:
        found = _run(source, vocabulary, media, threads)
    except RuntimeFailure as failure:
        path = source.paths[0]
        raise Error(f"libmtmd cannot run the source {path}: {failure}. Check it with gguf-check.") from failure
    return Towers(original, text_model=vocabulary, trials=list(map(TowerSample, media, found)))


def without_running(source: Checkpoint | GgufModel) -> Towers:
    """Only what a right projector holds, for the exact checks."""
    if isinstance(source, GgufModel):
        return Towers(ExpectedFile(source.metadata, contents_of_file(source)))
    mapped = map_projector(source, MappingOptions())
    return Towers(_original_of(mapped), mapped.warnings)


def examine_projector(towers: Towers, demands: Demands, model: GgufModel) -> Evidence:
    """Compare a file with the towers. Its error is that of the tower that is furthest off."""
    findings = compare_structure(model, towers.original, demands.threads)
    differences = [*findings.differences, *declared(towers.diagnostics)]
    exact = Evidence(differences, warnings=[*minor(towers.diagnostics), *towers.warnings])
    if towers.text_model is None or not towers.trials:
        return exact
    log_step("Running %s in libmtmd", model.paths[0])
    try:
        found = _run(model, towers.text_model, [each.medium for each in towers.trials], demands.threads)
    except RuntimeFailure as failure:
        return replace(exact, outcome=f"libmtmd cannot run the file: {failure}.")
    if not all(np.isfinite(rows).all() for rows in found):
        return replace(exact, outcome="libmtmd gives NaN or infinity.")

    errors, warnings = [], list(exact.warnings)
    for rows, trial in zip(found, towers.trials, strict=True):
        if trial.shows:
            warnings.append(_measured(rows, trial))
        elif rows.shape == trial.expected.shape:
            errors.append(_error(rows, trial.expected))
        else:
            shapes = f"the shape {list(rows.shape)}, and the source's {list(trial.expected.shape)}"
            return replace(exact, outcome=f"The embeddings have {shapes}.")
    error = max(errors)
    limit = math.sqrt(usual_limit(model, findings.squared_error) if demands.max_kld is None else demands.max_kld)
    outcome = None if error <= limit else f"The embeddings' relative error is {error:.3g}, over {limit:.3g}."
    return replace(exact, outcome=outcome, warnings=warnings, measures={"embedding_error": error})


def _error(found: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _measured(found: Floats, trial: TowerSample) -> Diagnostic:
    """How large the declared differences are in this model."""
    shape, names = trial.medium.shape, ", ".join(trial.shows)
    medium = f"an image of {shape[1]} x {shape[0]} pixels" if len(shape) > 1 else f"an audio clip of {shape[0]} samples"
    if found.shape == trial.expected.shape:
        result = f"embeddings with a relative error of {_error(found, trial.expected):.3g}"
    else:
        result = f"{len(found)} embeddings, and {len(trial.expected)} in the source"
    return note("measured-difference", names, f"With {names}, {medium} gives {result}.")


def _original_of(mapped: MappedProjector) -> ExpectedFile:
    return ExpectedFile(
        mapped.metadata, contents_of_source({name: each.source for name, each in mapped.tensors.items()})
    )


def _any_input(tower: StoredTower) -> Probe:
    if tower.modality == "audio":
        return _ANY_AUDIO
    side = _PATCHES_TO_A_SIDE * patch_size_of(tower)
    return ImageProbe(side, side)


def _run(model: GgufModel, text_model: Path, media: list[Bytes | Floats], threads: int | None) -> list[Floats]:
    width = next((tower.width for tower in towers_of(model.metadata, model.tensors)), None)
    if not width:
        raise RuntimeFailure("it does not show the length of an embedding")
    call = partial(mtmd.embeddings, model.paths[0], text_model, media, width, thread_count(threads))
    return in_child(call, environment=mtmd.CLEARED_MEMORY)


def _write_vocabulary(projector: Metadata, folder: Path) -> Path:
    """libmtmd tokenizes the text around an input. No embedding depends on it, so a vocabulary of bytes will do."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    needs_mrope = hyperparameter(projector, "projector_type") == "hunyuanvl"  # libmtmd counts its tokens by their grid
    metadata = {
        NAME_KEY: natural("qwen2vl" if needs_mrope else "llama"),
        Keys.Tokenizer.MODEL: natural("llama"),
        Keys.Tokenizer.LIST: array(Kind.STRING, tokens),
        Keys.Tokenizer.TOKEN_TYPE: array(Kind.INT32, kinds),
    }
    path = folder / "bytes.gguf"
    write_plans([{path: Plan(metadata, [])}])
    return path


def _write_text_model(checkpoint: Checkpoint, folder: Path) -> Path:
    path = folder / "text.gguf"
    mapped = map_model(checkpoint, MappingOptions())
    spec = typed_spec(mapped.metadata, mapped.tensors, [], PackedOptions(requantize=True))
    write_plans([{path: build_plan(spec, None, {}, {}, KeyOptions())}])
    return path
