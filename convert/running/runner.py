"""The ways to run a streamed model: for its outputs, for what a hook gathers, or forward and back."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from gguf_tools.options import Progress

from ..opening.mapped import SourceModel
from .batching import batched
from .devices import Device
from .hooks import ForwardHook
from .parameters import Parameter
from .resume_state import ResumeState
from .scheduler import AfterExpert, AfterLayer, LayerScheduler
from .streamed import Scored, StreamedModel

logger = logging.getLogger(__name__)


class LayerRunner:
    """Runs batches through a checkpoint. It needs memory for two layers, and for two of their experts.

    `replaced` has other values for some of its parameters. Calibration is not `is_exact`, and so runs faster.
    Raises `Error` if transformers cannot build the model, or two layers do not fit on the device.
    """

    def __init__(
        self,
        source: SourceModel,
        device: Device,
        replaced: Mapping[str, Parameter] | None = None,
        *,
        is_exact: bool = True,
    ) -> None:
        self.model = StreamedModel(source, device, replaced, is_exact)
        self.device, self.parameters, self.is_encoder = device, self.model.parameters, source.is_encoder

    def outputs(self, batches: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Run the batches, and yield each one's logits, or an encoder's last hidden states.

        An encoder-decoder reads each batch, and then predicts it from the start token and all its tokens but the first.
        """
        for pieces in self.outputs_in_pieces(batches):
            yield torch.cat(list(pieces), dim=1)

    def outputs_in_pieces(
        self,
        batches: Sequence[torch.Tensor],
        *,
        hook: ForwardHook | None = None,
        progress: Progress | None = None,
        scored: Scored | None = None,
    ) -> Iterator[Iterator[torch.Tensor]]:
        """Yield each batch's outputs, cut into pieces of a few tokens. Take them before the next batch's.

        `scored` is given each batch's scores, if the model is a reranker or another classifier.
        """
        for batch, hidden in zip(batches, LayerScheduler(self.model, hook, progress).run(batches, scored), strict=True):
            yield self.model.finish(batch, hidden, scored)

    def run_with_hook(
        self,
        chunks: Sequence[torch.Tensor],
        hook: ForwardHook,
        *,
        after_layer: AfterLayer,
        after_expert: AfterExpert | None = None,
        progress: Progress | None = None,
        resume_state: ResumeState | None = None,
    ) -> None:
        """Run the chunks, in batches, only for what `hook` gathers. It sees the head's input, which is not multiplied.

        `after_layer` is called with a layer's parameters when all batches have passed it, and after the head with all
        parameters. `after_expert` is called with the stacks and the number of each expert that they have passed. With a
        `resume_state`, finished layers are skipped, and what `after_layer` returns is its notes.
        """
        end = len(self.model.layers) + 1
        if resume_state and resume_state.done == end:
            logger.info("All the layers were calibrated in an earlier run")
            return
        batches = batched(chunks, self.model)
        for _ in LayerScheduler(self.model, hook, progress, after_layer, after_expert, resume_state).run(batches):
            pass
        notes = after_layer(self.parameters)
        if resume_state:
            resume_state.advance(end, notes, [])

    def backpropagate(
        self, batch: torch.Tensor, hook: ForwardHook, loss: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Run one batch forward under `hook`, and then back from the `loss` of its logits.

        For gradients, `hook` puts gradient hooks on the outputs that it sees. This is activation checkpointing: only
        each layer's input is kept, and the backward pass reads and runs the layer again.
        """
        model = self.model

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), model.mode.applying(hook)  # the second run must take the same steps

        checkpointed = partial(
            checkpoint, model.run_layer, use_reentrant=False, preserve_rng_state=False, context_fn=contexts
        )
        with model.streaming(checkpointed), torch.enable_grad():
            with model.mode.applying(hook):
                output = model.forward(batch)
            torch.autograd.backward(loss(output))
