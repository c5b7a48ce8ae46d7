"""Run a projector or an MTP head in each runtime, beside a text model."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.runtimes.installed import Runtime
from gguf_tools.runtimes.projectors import is_projector, towers_of
from gguf_tools.workers.threads import thread_count

from ...child_process import in_child
from ...reports import Behaviour, FileVerdict
from .. import llama
from ..runtime_verdicts import Observed, with_runtimes
from ..side_files import HEAD_NOT_RUN
from .drafting import observe_drafting
from .image import IMAGE_CONTEXT, ImageTrial
from .pieces import Pieces
from .session import Setup
from .trial import observe


def with_side_behaviour(
    verdict: FileVerdict,
    path: Path,
    text_models: Sequence[Path],
    runtimes: Sequence[Runtime],
    accept: Sequence[str],
    threads: int | None,
) -> FileVerdict:
    """Add how a side file behaves, with the first of the text models that each runtime runs."""
    try:
        side = read_model(path)
    except Error:
        return verdict  # which tells of the damage
    count, has_towers = thread_count(threads), is_projector(side.metadata)
    towers = towers_of(side.metadata, side.tensors) if has_towers else []
    vision = next((tower for tower in towers if tower.modality == "vision"), None)

    @cache
    def setup_with(text_model: Path) -> tuple[Setup, ImageTrial | None]:
        model = read_model(text_model)
        pieces = _pieces_of(model)
        if not has_towers:
            return Setup(model, count, pieces, mtp_head=path), None
        setup = Setup(model, count, pieces, context=IMAGE_CONTEXT, projector=path)
        return setup, ImageTrial(side, vision, model, pieces, count) if vision else None

    def observed_in(runtime: Runtime) -> Observed:
        for setup, image in map(setup_with, text_models):
            if has_towers:
                observed = observe(runtime, setup, {"image": image.check} if image else {})
            else:
                observed = observe_drafting(runtime, setup)
            alone = replace(setup, projector=None, mtp_head=None)
            if "loading" not in observed.differences or "loading" in observe(runtime, alone, {}).held:
                return observed
        own: Behaviour = "image" if has_towers else "mtp"
        reason = "No text model runs there." if text_models else "It needs a text model. Give both files."
        return Observed(runtime.name, not_checked={own: reason})

    observations = list(map(observed_in, runtimes))
    if any("mtp" in each.held for each in observations):
        verdict = verdict.model_copy(update={"diagnostics": [it for it in verdict.diagnostics if it != HEAD_NOT_RUN]})
    return with_runtimes(verdict, observations, accept)


def _pieces_of(model: GgufModel) -> Pieces:
    with contextlib.suppress(Error):  # then no runtime loads it either
        return Pieces(in_child(partial(llama.spell, model.paths[0], [], [])).pieces)
    return Pieces()
