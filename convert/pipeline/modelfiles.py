"""The Modelfile of each output, with `--modelfile`."""

from collections.abc import Sequence

from gguf_tools.editing.modelfile import Modelfile, plan_modelfile
from gguf_tools.planning.plan import PlannedModel

from ..opening.source import ModelSource
from .request import Request
from .type_choice import TypeChoice


def plan_modelfiles(
    source: ModelSource, plans: Sequence[PlannedModel], choices: Sequence[TypeChoice], request: Request
) -> list[Modelfile | None]:
    """One for each plan. A projector has none, and its first type is named in the others. Raises `Error` if refused."""
    if not request.ollama.modelfile:
        return [None] * len(plans)
    outputs = list(zip(plans, choices, strict=True))
    projector = next((planned for planned, choice in outputs if choice.model.side), None)
    inputs, overwrite = [*source.files, *request.named_files], request.run.overwrite
    return [
        None
        if choice.model.side
        else plan_modelfile(planned, request.ollama, inputs, overwrite=overwrite, own_projector=projector)
        for planned, choice in outputs
    ]
