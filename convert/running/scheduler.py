"""Pass all the text through one layer, free it, and go on to the next, which was read meanwhile.

Each batch runs the model's own `forward` in a greenlet, which pauses before every layer. So nothing here knows what
an architecture passes from layer to layer. It also pauses for each expert, so that one expert at a time is in memory.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from greenlet import getcurrent, greenlet

from gguf_tools.common.steps import log_step
from gguf_tools.options import Progress

from .experts import Turn
from .hooks import ForwardHook
from .resume_state import ResumeState, digest_of
from .streamed import Scored, StreamedModel

logger = logging.getLogger(__name__)

# Batches that wait for an expert hold more than those between layers. Each group of so many reads the experts again.
_CHUNKS_IN_A_LAYER = 64
# For layers that a resumed run passes again. With no hook at all, they would take other matmuls, and give other bytes.
_AS_BEFORE = ForwardHook()

AfterLayer: TypeAlias = Callable[[Collection[str]], Any]
AfterExpert: TypeAlias = Callable[[Collection[str], int], None]


class _Pass(greenlet):  # type: ignore[misc]
    """One batch on its way through the model."""

    first_layer = 0  # the layers before it are skipped, and give `earlier_result`
    earlier_result: Any = None
    inputs = ""  # a digest of what the layer that it waits for was given

    def __init__(self, number: int, model: StreamedModel, batch: torch.Tensor, scored: Scored | None) -> None:
        super().__init__(partial(model.forward, batch, scored))
        self.number, self.mode, self.chunks = number, model.mode, len(batch)

    def resume(self, hook: ForwardHook | None) -> Any:
        """Run until the next pause. Gives the expert that it waits for, or at the end its output."""
        with torch.no_grad(), self.mode.applying(hook):
            return self.switch()


@dataclass(frozen=True)
class LayerScheduler:
    """One run of some batches. `LayerRunner.run_with_hook` explains the fields."""

    model: StreamedModel
    hook: ForwardHook | None
    progress: Progress | None
    after_layer: AfterLayer | None = None
    after_expert: AfterExpert | None = None
    resume_state: ResumeState | None = None

    def run(self, batches: Sequence[torch.Tensor], scored: Scored | None = None) -> Iterator[torch.Tensor]:
        """Yield the input of the head for each batch, or the output of a model that has none."""
        model, loader, state = self.model, self.model.loader, self.resume_state
        count, done = len(model.layers), state.done if state else 0
        log_step("Running %d chunks through %d layers on %s", sum(map(len, batches)), count, model.device.label)
        streaming = model.streaming(self._pause, getcurrent().switch, stops_at_head=True)
        with ThreadPoolExecutor(1) as reader, streaming, contextlib.ExitStack() as cleanup:

            def new_passes() -> list[_Pass]:
                passes = [_Pass(number, model, batch, scored) for number, batch in enumerate(batches)]
                for each in passes:
                    cleanup.callback(each.throw)  # the garbage collector cannot free one that is paused
                return passes

            passes = new_passes()
            first = done if state and done and self._skip_layers(passes, state) else 0
            upcoming = reader.submit(loader.read, first)
            if not first:
                passes = new_passes() if done else passes
                for each in passes:
                    each.resume(_AS_BEFORE if done else self.hook)  # through the embedding, up to the first layer
            for index in range(first, count):
                loader.load(index, upcoming.result())
                upcoming = reader.submit(loader.read, index + 1)
                self._through_layer(passes, reader, is_new=index >= done)
                loader.release()
                if self.after_layer and index >= done:
                    notes = self.after_layer(loader.names_by_layer[index])
                    if state and index + 1 < count:
                        state.advance(index + 1, notes, [each.inputs for each in passes])
                if self.progress:
                    self.progress(index + 1, count)
            for each in passes:
                yield each.resume(self.hook)  # through the final norm

    def _pause(self, index: int, forward: partial[Any]) -> Any:
        current, state = getcurrent(), self.resume_state
        if index < current.first_layer:
            return current.earlier_result
        current.earlier_result = None
        if state:
            current.inputs = digest_of((forward.args, forward.keywords))
        current.parent.switch()  # until this layer's weights are loaded
        result = forward()
        if index == len(self.model.layers) - 1:
            current.parent.switch()  # so that the batches reach the head one by one
        elif state and index >= state.done:
            state.keep_result(index, current.number, result)
        return result

    def _skip_layers(self, passes: list[_Pass], state: ResumeState) -> bool:
        """Bring the passes to the first unfinished layer, if that gives it the very inputs that it had before.

        It does not where layers hand on more than their results, such as shared keys and values.
        """
        if len(passes) != len(state.inputs):  # another device cuts other batches
            return False
        for each, inputs in zip(passes, state.inputs, strict=True):
            each.first_layer, each.earlier_result = state.done, state.last_result(each.number, self.model.device.place)
            with contextlib.suppress(Exception):  # the model's code may not take one layer's result for another's
                if each.earlier_result is not None:
                    each.resume(_AS_BEFORE)
            if each.inputs != inputs:
                logger.info("Resuming after layer %d; the text passes the layers before it again", state.done)
                for paused in passes:
                    paused.throw()
                return False
        logger.info("Resuming after layer %d, from its stored activations", state.done)
        return True

    def _through_layer(self, passes: list[_Pass], reader: ThreadPoolExecutor, *, is_new: bool) -> None:
        """Each expert is read once, for all the batches that wait for it."""
        experts = self.model.loader.experts
        hook, after_expert = (self.hook, self.after_expert) if is_new else (_AS_BEFORE, None)
        together = len(passes) if after_expert else max(_CHUNKS_IN_A_LAYER // passes[0].chunks, 1)
        for start in range(0, len(passes), together):
            waits = {each: each.resume(hook) for each in passes[start : start + together]}
            while waits := {each: wait for each, wait in waits.items() if isinstance(wait, Turn)}:
                served = min(waits.values())
                experts.load(served, reader)
                waits |= {each: each.resume(hook) for each, wait in waits.items() if wait == served}
                if after_expert:
                    after_expert(experts.names_in(served), served.expert)
            experts.release()
