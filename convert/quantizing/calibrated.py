"""Run the text through the model layer by layer, and encode each weight as soon as the text has passed it."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from gguf_tools.common.steps import log_step
from gguf_tools.options import Progress
from gguf_tools.planning.model_spec import Choice
from gguf_tools.tensors.input_transform import InputTransform

from ..measuring.fisher import Fisher
from ..measuring.prepared import Prepared
from ..measuring.workspace import Workspace
from .encoding import LayerEncoder
from .scratch_weights import ScratchWeight


def encode_calibrated(
    choices: list[Choice],
    transforms: Sequence[Mapping[str, InputTransform | None]],
    prepared: Prepared,
    fisher: Fisher | None,
    workspace: Workspace,
    progress: Progress | None,
) -> list[Choice]:
    """The same choices, with each weight that is to be quantized encoded by GPTQ. Its blocks wait in `workspace`.

    `transforms` has each choice's changes of basis. The text passes once for all. `fisher` is needed if a tensor
    `uses_yaqa`. Raises `Error` if a weight's input is not finite.
    """
    sites = prepared.sites_with_head
    # Outputs may share a tensor.
    planned = {it: own[name] for choice, own in zip(choices, transforms, strict=True) for name, it in choice.items()}
    wanted = [it for it in planned if it.name in sites and it.type.block > 1 and not it.copied]
    if not wanted:
        return choices
    log_step("Encoding %d weights with GPTQ", len(wanted))
    scratch, resume_state = workspace.scratch("gptq"), workspace.resume_state("gptq")
    weights = [ScratchWeight(tensor, sites[tensor.name], planned[tensor], scratch) for tensor in wanted]
    for number in resume_state.notes if resume_state and resume_state.done else []:
        weights[number].experts_left.clear()

    def after_layer(_parameters: Collection[str]) -> list[int]:
        encoder.encode_layer()
        scratch.sync()
        return [number for number, weight in enumerate(weights) if not weight.experts_left]

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        encoder = LayerEncoder(weights, prepared, fisher, threads)
        prepared.runner.run_with_hook(
            prepared.batches,
            encoder,
            after_layer=after_layer,
            after_expert=encoder.encode_expert,
            progress=progress,
            resume_state=resume_state,
        )
    done = {weight.tensor: weight.finished() for weight in weights if not weight.experts_left}
    return [{name: done.get(tensor, tensor) for name, tensor in choice.items()} for choice in choices]
