"""What is encoded before the writing begins: weights by GPTQ, and the global scales that it or a cluster needs."""

from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from gguf_tools.common.steps import log_step
from gguf_tools.options import CalibrationOptions
from gguf_tools.planning.global_scales import weights_to_scale
from gguf_tools.planning.model_spec import Choice
from gguf_tools.storage.saved_work import SavedWork
from gguf_tools.workers.threads import Runner
from gguf_tools.writing.ledger import journaled

from .choosing import with_scales
from .measuring import Statistics
from .request import Request
from .type_choice import TypeChoice

if TYPE_CHECKING:
    from ..measuring.prepared import Prepared


def with_measured_scales(
    choices: list[TypeChoice], request: Request, workers: Runner, saved: SavedWork | None
) -> list[TypeChoice]:
    """The choices with their global scales known. It is the same list if the jobs can find those as they write."""
    # A cluster's workers cannot share a scale that one of them finds.
    cannot_wait = request.run.scheduler or any(choice.uses_gptq for choice in choices)
    if not (cannot_wait and any(weights_to_scale(it.model.spec, [it.tensors]) for it in choices)):
        return choices
    log_step("Reading the weights for their global scales")
    workers = journaled(workers, saved.folder) if saved else workers
    by_model = groupby(choices, lambda choice: choice.model.side)
    return [choice for _, same in by_model for choice in with_scales(list(same), workers)]


def gptq(choices: list[TypeChoice], statistics: Statistics | None, options: CalibrationOptions) -> list[TypeChoice]:
    """The choices with the main model's weights encoded by GPTQ. Without `--calibrate` it is the same list."""
    main = [choice for choice in choices if choice.uses_gptq]
    if not (main and statistics):
        return choices
    from ..quantizing.calibrated import encode_calibrated

    prepared = statistics.prepared_for(main[0].model)
    transforms = [{name: it.model.spec.weights[name].transform for name in it.tensors} for it in main]
    planned = [_with_yaqa(choice, prepared) for choice in main]
    fisher = statistics.fisher if any(it.uses_yaqa for each in planned for it in each.values()) else None
    tensors = encode_calibrated(planned, transforms, prepared, fisher, statistics.workspace, options.layer_progress)
    return [replace(choice, tensors=own) for choice, own in zip(main, tensors, strict=True)] + choices[len(main) :]


def _with_yaqa(choice: TypeChoice, prepared: "Prepared") -> Choice:
    """It needs the Fisher, whose backward pass reads each expert a dozen times. Only a budget is worth that."""
    if prepared.runner.is_encoder or (prepared.routers and not choice.output.types.has_budget):
        return choice.tensors
    related = {name for name, site in prepared.sites.items() if site.parameter in prepared.queries_and_keys}
    return {name: replace(it, uses_yaqa=True) if name in related else it for name, it in choice.tensors.items()}
