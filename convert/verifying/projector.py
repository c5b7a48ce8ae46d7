"""Examine a projector: its keys and tensors, and the embeddings that libmtmd computes of a picture or a sound."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from gguf import Keys, TokenType

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import require_extra
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.planning.plan import Plan
from gguf_tools.runtimes.architectures import NAME_KEY, hyperparameter
from gguf_tools.runtimes.projectors import StoredTower, towers_of
from gguf_tools.workers.threads import thread_count
from gguf_tools.writing.write_plan import write_plans

from ..child_process import RuntimeFailure, in_child
from ..drafts.outputs import outputs_of
from ..drafts.projector import map_projector
from ..loading import Checkpoint
from ..mapping.towers.probes import Picture, Probe, Sound
from ..options import ConvertOptions, MappingOptions
from . import mtmd
from .contents import contents_of_file, contents_of_source
from .limit import usual_limit
from .samples import medium_for
from .structure import Original, compare_structure
from .verdicts import Demands, Evidence

# For Pixtral's breaks libmtmd multiplies unset memory by zero, which may give NaN. glibc then clears it first.
_CLEARED_MEMORY = {"MALLOC_PERTURB_": "255"}
# Between two GGUF files any size will do, since libmtmd prepares the input for both.
_PATCHES_TO_A_SIDE = 24
_ANY_SOUND = Sound(48_000, 16_000)
_NOT_RUN = "This projector runs only with its text model, so it was not run. Give the checkpoint as the source."


@dataclass(frozen=True)
class Towers:
    """What a right projector holds, and what it gives. There are no `media` if it cannot be run."""

    original: Original
    text_model: Path | None
    media: list[Bytes | Floats]
    embeddings: list[Floats]


def from_checkpoint(checkpoint: Checkpoint, folder: Path) -> Towers:
    """Run a checkpoint's towers in transformers. Raises `Error` if they cannot be run."""
    require_extra("verify", "torch", "transformers", "PIL")
    from ..running.towers import load_towers, tower_embeddings

    mapped = map_projector(checkpoint, MappingOptions())
    log_step("Running the source's towers in transformers")
    assert mapped.model.weights
    model = load_towers(checkpoint.whole_config, mapped.model.weights)
    media = [medium_for(probe) for probe in mapped.model.probes]
    embeddings = [
        tower_embeddings(model, checkpoint.folder, probe, medium)
        for probe, medium in zip(mapped.model.probes, media, strict=True)
    ]
    if not all(np.isfinite(rows).all() for rows in embeddings):
        raise Error("The source's towers give NaN or infinity in transformers. Download or export it again.")
    is_streamed = _only_streams(mapped.metadata)
    text_model = _write_text_model(checkpoint, folder) if is_streamed else _write_vocabulary(mapped.metadata, folder)
    tensors = contents_of_source({name: each.source for name, each in mapped.tensors.items()})
    return Towers(Original(mapped.metadata, tensors), text_model, media, embeddings)


def from_gguf(source: GgufModel, folder: Path, threads: int | None) -> Towers:
    """Run another projector in libmtmd. Raises `Error` if it cannot be run."""
    original, vocabulary = (
        Original(source.metadata, contents_of_file(source)),
        _write_vocabulary(source.metadata, folder),
    )
    if _only_streams(source.metadata):
        return Towers(original, vocabulary, [], [])
    media = [medium_for(_any_input(tower)) for tower in towers_of(source.metadata, source.tensors)]
    try:
        return Towers(original, vocabulary, media, _run(source, vocabulary, media, threads))
    except RuntimeFailure as failure:
        path = source.paths[0]
        raise Error(f"libmtmd cannot run the source {path}: {failure}. Check it with gguf-check.") from failure


def without_running(source: Checkpoint | GgufModel) -> Towers:
    """Only what a right projector holds, for the exact checks."""
    if isinstance(source, GgufModel):
        return Towers(Original(source.metadata, contents_of_file(source)), None, [], [])
    mapped = map_projector(source, MappingOptions())
    tensors = contents_of_source({name: each.source for name, each in mapped.tensors.items()})
    return Towers(Original(mapped.metadata, tensors), None, [], [])


def examine_projector(towers: Towers, demands: Demands, model: GgufModel) -> Evidence:
    """Compare a file with the towers. Its error is that of the tower that is furthest off."""
    findings = compare_structure(model, towers.original, demands.threads)
    if towers.text_model is None:
        return Evidence(findings.differences)
    if not towers.media:
        return Evidence(findings.differences, warnings=[_NOT_RUN])
    log_step("Running %s in libmtmd", model.paths[0])
    try:
        found = _run(model, towers.text_model, towers.media, demands.threads)
    except RuntimeFailure as failure:
        return Evidence(findings.differences, outcome=f"libmtmd cannot run the file: {failure}.")

    errors = []
    for rows, expected in zip(found, towers.embeddings, strict=True):
        if rows.shape != expected.shape:
            problem = f"The embeddings have the shape {list(rows.shape)}, and the source's {list(expected.shape)}."
            return Evidence(findings.differences, outcome=problem)
        if not np.isfinite(rows).all():
            return Evidence(findings.differences, outcome="libmtmd gives NaN or infinity.")
        errors.append(float(np.linalg.norm(rows - expected) / np.linalg.norm(expected)))
    error = max(errors)
    limit = math.sqrt(usual_limit(model, findings.squared_error) if demands.max_kld is None else demands.max_kld)
    outcome = None if error <= limit else f"The embeddings' relative error is {error:.3g}, over {limit:.3g}."
    return Evidence(findings.differences, outcome=outcome, measures={"embedding_error": error})


def _any_input(tower: StoredTower) -> Probe:
    if tower.modality == "audio":
        return _ANY_SOUND
    patch = tower.get("patch_size")
    side = _PATCHES_TO_A_SIDE * (patch if type(patch) is int and 0 < patch <= 64 else 16)
    return Picture(side, side)


def _only_streams(metadata: Metadata) -> bool:
    return bool(hyperparameter(metadata, "projector_type") == mtmd.STREAMED_TYPE)


def _run(model: GgufModel, text_model: Path, media: list[Bytes | Floats], threads: int | None) -> list[Floats]:
    width = next((tower.width for tower in towers_of(model.metadata, model.tensors)), None)
    if not width:
        raise RuntimeFailure("it does not show the length of an embedding")
    call = partial(mtmd.embeddings, model.paths[0], text_model, media, width, thread_count(threads))
    return in_child(call, environment=_CLEARED_MEMORY)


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
    (output,) = outputs_of(checkpoint, path, [None], ConvertOptions(requantize=True))
    write_plans([planned.parts for planned in output.order().plans()])
    return path
