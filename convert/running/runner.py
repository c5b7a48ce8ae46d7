"""Pass all the text through one layer, free it, and go on to the next, which was read meanwhile.

Each batch runs the model's own `forward` in a greenlet, which pauses before every layer. So nothing here knows what
an architecture passes from layer to layer. It also pauses for each expert, so that one expert at a time is in memory.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import torch
from greenlet import getcurrent, greenlet
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from gguf_tools.common.errors import Error
from gguf_tools.options import Progress
from gguf_tools.tensors.operations import take

from ..drafts.mapped import SourceModel
from .bookmark import Bookmark, digest_of
from .devices import Device
from .experts import Experts, Turn
from .head import times_head, times_head_in_pieces
from .parameters import find_parameter
from .skeleton import empty_model, has_classifier
from .watching import Watcher, Watching

logger = logging.getLogger(__name__)

# Batches that wait for an expert hold more than those between layers. Each group of so many reads the experts again.
_BATCHES_IN_A_LAYER = 64

Scored: TypeAlias = Callable[[torch.Tensor], None]


class _HeadReached(Exception):
    """Ends a forward pass at the head. Its argument is the head's input."""


class _Pass(greenlet):  # type: ignore[misc]
    """One batch on its way through the model."""

    number = 0
    first_layer = 0  # the layers before it are skipped, and give `earlier_result`
    earlier_result: Any = None
    inputs = ""  # a digest of what the layer that it waits for was given


class LayerRunner:
    """transformers' model for a checkpoint. At most two layers are in memory, and of their experts at most two.

    Raises `Error` if transformers cannot build the model, or two layers do not fit on the device.
    """

    def __init__(self, source: SourceModel, device: Device) -> None:
        self.device = device
        self.is_encoder = source.is_encoder
        self.model = empty_model(source)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        shapes = {name: shape for name, shape in shapes.items() if not name.endswith(source.in_transformers.computed)}
        self.parameters = {name: find_parameter(name, shape, source) for name, shape in shapes.items()}
        self._head_module = None if self.is_encoder else self.model.get_output_embeddings()
        heads = (name for name, module in self.model.named_modules() if module is self._head_module)
        self.head_name = f"{next(heads, 'lm_head')}.weight"
        self._scores = source.scores
        self._has_classifier = has_classifier(source)
        self._states = torch.empty(0)  # what a classifier's head was last given
        has_both_sides = source.in_transformers.is_encoder_decoder and not self.is_encoder
        self._decoder_start = (source.config.get("decoder_start_token_id") or 0) if has_both_sides else None
        named_layers = _named_layers(self.model, lists=2 if has_both_sides else 1)
        self._prefixes = tuple(f"{name}." for name in named_layers)
        self.layers = list(named_layers.values())
        self._watching = Watching()
        self._experts = Experts(self.model, self.parameters, device, self._watching)
        self._loaded_layer: int | None = None
        self._at_head: Callable[[torch.Tensor], torch.Tensor] = self._whole_logits
        self._stack_results: dict[nn.Module, Any] = {}
        self._repeats_stacks = False
        self._around_layer: Callable[[int, Callable[[], Any]], Any] = lambda _index, forward: forward()
        self._intercept_modules()
        self._require_room()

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
        watcher: Watcher | None = None,
        progress: Progress | None = None,
        scored: Scored | None = None,
    ) -> Iterator[Iterator[torch.Tensor]]:
        """Like `outputs`, with each batch's logits cut into pieces of a few tokens. Take them before the next batch's.

        `watcher` sees every matmul. `scored` is given each batch's scores, if the model is a reranker or another
        classifier.
        """
        for batch, output in zip(batches, self._run(batches, watcher, progress, scored), strict=True):
            yield iter([output]) if self._head_module is None else self._logits_in_pieces(batch, output, scored)

    def watch(
        self,
        batches: Sequence[torch.Tensor],
        watcher: Watcher,
        *,
        after_layer: Callable[[Collection[str]], Any],
        after_expert: Callable[[Collection[str], int], None] | None = None,
        progress: Progress | None = None,
        bookmark: Bookmark | None = None,
    ) -> None:
        """Run the batches only for what `watcher` gathers. The head's input is watched, but not multiplied.

        `after_layer` is called with a layer's parameters when all batches have passed it, and after the head with all
        parameters. `after_expert` is likewise called with the stacks and the number of each expert that a token
        reached. With a `bookmark`, finished layers are not watched again, and what `after_layer` returns is its notes.
        """
        end = len(self.layers) + 1
        if bookmark and bookmark.done == end:
            logger.info("All the layers were calibrated in an earlier run")
            return
        for _ in self._run(batches, watcher, progress, None, after_layer, after_expert, bookmark):
            pass
        notes = after_layer(self.parameters)
        if bookmark:
            bookmark.advance(end, notes, [])

    def backpropagate(
        self, batch: torch.Tensor, watcher: Watcher, loss: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Run one batch forward under `watcher`, and then back from the `loss` of its logits.

        The watcher gets the gradients by hooking the outputs that it sees. Only each layer's input is kept: on the way
        back the layer is read and run again.
        """

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), self._watching.by(Watcher())  # the second run must take the same steps

        self._around_layer = partial(checkpoint, self._with_layer, use_reentrant=False, context_fn=contexts)
        self._at_head = self._whole_logits
        self._experts.wait_for = self._experts.load
        with self._guarded(), torch.enable_grad():
            with self._watching.by(watcher):
                output = self._forward(batch)
            torch.autograd.backward(loss(output))

    @contextlib.contextmanager
    def on_demand(self) -> Iterator[PreTrainedModel]:
        """The model, to be called as any of transformers' is. Each call reads every layer as it reaches it."""
        self._around_layer, self._at_head = self._with_layer, self._whole_logits
        self._experts.wait_for = self._experts.load
        with self._guarded(), torch.no_grad():
            yield self.model

    def _with_layer(self, index: int, forward: Callable[[], Any]) -> Any:
        if self._loaded_layer != index:
            self._release()
            self._install(index, self._read_layer(index))
        return forward()

    def _run(
        self,
        batches: Sequence[torch.Tensor],
        watcher: Watcher | None,
        progress: Progress | None,
        scored: Scored | None,
        after_layer: Callable[[Collection[str]], Any] | None = None,
        after_expert: Callable[[Collection[str], int], None] | None = None,
        bookmark: Bookmark | None = None,
    ) -> Iterator[torch.Tensor]:
        """Yield the input of the head for each batch, or the output of a model that has none."""
        count, done = len(self.layers), bookmark.done if bookmark else 0
        logger.info("Running %d chunks through %d layers on %s", len(batches), count, self.device.label)
        self._around_layer = partial(self._pause, getcurrent(), bookmark)
        self._experts.wait_for = getcurrent().switch
        self._at_head = _stop_at_head
        with ThreadPoolExecutor(1) as reader, self._guarded(), contextlib.ExitStack() as cleanup:

            def new_passes() -> list[_Pass]:
                passes = [_Pass(partial(self._forward, batch, scored)) for batch in batches]
                for number, each in enumerate(passes):
                    each.number = number
                    cleanup.callback(each.throw)  # the garbage collector cannot free one that is paused
                return passes

            passes = new_passes()
            first = done if bookmark and done and self._skip_layers(passes, bookmark) else 0
            upcoming: Future[dict[str, torch.Tensor]] = reader.submit(self._read_layer, first)
            if not first:
                passes = new_passes() if done else passes
                for each in passes:
                    self._resume(each, None if done else watcher)  # through the embedding, up to the first layer
            for index in range(first, count):
                is_new = index >= done
                self._install(index, upcoming.result())
                upcoming = reader.submit(self._read_layer, index + 1)
                self._through_layer(passes, watcher if is_new else None, after_expert if is_new else None, reader)
                self._release()
                if after_layer and is_new:
                    notes = after_layer(self._names_in(index))
                    if bookmark and index + 1 < count:
                        bookmark.advance(index + 1, notes, [each.inputs for each in passes])
                if progress:
                    progress(index + 1, count)
            for each in passes:
                yield self._resume(each, watcher)  # through the final norm

    def _pause(self, driver: greenlet, bookmark: Bookmark | None, index: int, forward: Any) -> Any:
        current = getcurrent()
        assert isinstance(current, _Pass)
        if index < current.first_layer:
            return current.earlier_result
        current.earlier_result = None
        if bookmark:
            current.inputs = digest_of((forward.args, forward.keywords))
        driver.switch()  # until this layer's weights are loaded
        result = forward()
        if index == len(self.layers) - 1:
            driver.switch()  # so that the batches reach the head one by one
        elif bookmark and index >= bookmark.done:
            bookmark.keep_result(index, current.number, result)
        return result

    def _skip_layers(self, passes: list[_Pass], bookmark: Bookmark) -> bool:
        """Bring the passes to the first unfinished layer, if that gives it the very inputs that it had before.

        It does not where layers hand on more than their results, such as shared keys and values.
        """
        for each, inputs in zip(passes, bookmark.inputs, strict=True):
            each.first_layer, each.earlier_result = bookmark.done, bookmark.last_result(each.number, self.device.place)
            with contextlib.suppress(Exception):  # the model's code may not take one layer's result for another's
                if each.earlier_result is not None:
                    self._resume(each, None)
            if each.inputs != inputs:
                logger.info("Resuming after layer %d; the text passes the layers before it again", bookmark.done)
                for paused in passes:
                    paused.throw()
                return False
        logger.info("Resuming after layer %d, from its stored activations", bookmark.done)
        return True

    def _through_layer(
        self,
        passes: list[_Pass],
        watcher: Watcher | None,
        after_expert: Callable[[Collection[str], int], None] | None,
        reader: ThreadPoolExecutor,
    ) -> None:
        """Each expert is read once, for all the batches that wait for it."""
        together = len(passes) if after_expert else _BATCHES_IN_A_LAYER
        for start in range(0, len(passes), together):
            wishes = {each: self._resume(each, watcher) for each in passes[start : start + together]}
            while wishes := {each: wish for each, wish in wishes.items() if isinstance(wish, Turn)}:
                turn = min(wishes.values())
                self._experts.load(turn, reader)
                wishes |= {each: self._resume(each, watcher) for each, wish in wishes.items() if wish == turn}
                if after_expert:
                    after_expert(self._experts.names_in(turn), turn.expert)
            self._experts.release()

    def _resume(self, paused: greenlet, watcher: Watcher | None) -> Any:
        with torch.no_grad(), self._watching.by(watcher):
            return paused.switch()

    def _forward(self, batch: torch.Tensor, scored: Scored | None = None) -> torch.Tensor:
        inputs = {"input_ids": batch.to(self.device.place)}
        if self._decoder_start is not None:
            inputs["decoder_input_ids"] = inputs["input_ids"].clone()
            inputs["decoder_input_ids"][:, 0] = self._decoder_start
        try:
            result = self.model(**inputs, use_cache=False)
        except _HeadReached as reached:
            hidden: torch.Tensor = reached.args[0]
            return hidden
        if self._has_classifier:
            if scored:
                scored(result.logits)
            return self._states
        output: torch.Tensor = result.last_hidden_state if self.is_encoder else result.logits
        return output

    def _logits_in_pieces(
        self, batch: torch.Tensor, hidden: torch.Tensor, scored: Scored | None
    ) -> Iterator[torch.Tensor]:
        """A model may cap or scale what its head gives, so its `forward` finishes each piece, without its layers."""
        for piece in times_head_in_pieces(hidden, self.parameters[self.head_name].pieces[0]):
            self._at_head, self._repeats_stacks = partial(self._with_bias, piece), True
            try:
                with torch.no_grad():
                    logits = self._forward(batch)
            finally:
                self._at_head, self._repeats_stacks = _stop_at_head, False
            yield logits
        if scored and self._scores:
            scored(logits[:, -1, list(self._scores.tokens)])

    def _run_stack(self, stack: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._repeats_stacks:
            self._stack_results[stack] = forward(*arguments, **options)
        return self._stack_results[stack]

    def _keep_states(self, _stack: nn.Module, _inputs: Any, result: Any) -> None:
        self._states = result.last_hidden_state

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise Error(f"{self.device.label} ran out of memory. Use fewer --chunks, or --device cpu.") from error
        finally:
            self._release()
            self._stack_results = {}
            self.device.flush_cache()

    def _intercept_modules(self) -> None:
        """Route the layers, the embeddings and the head through us. The little that is left stays loaded."""
        streamed = {self.head_name}
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding):
                streamed.add(f"{name}.weight")
                _replace(module, "weight", torch.empty(0, device=self.device.place))  # a model may ask where it is
                module.forward = partial(self._embed, f"{name}.weight", module, module.forward)  # type: ignore[method-assign]
            elif isinstance(module, PreTrainedModel) and self._is_before_head(module):
                module.forward = partial(self._run_stack, module, module.forward)
            elif self._experts.stacks and type(module).__name__.endswith("Attention"):
                module.register_forward_hook(_without_attention_weights)
        if self._has_classifier:
            self.model.base_model.register_forward_hook(self._keep_states)
        if self._head_module is not None:
            self._head_module.forward = self._head
            # A model may ask for its dtype.
            _replace(self._head_module, "weight", torch.empty(0, device=self.device.place))
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device.place))
        outside_layers = [name for name in self.parameters if not name.startswith(self._prefixes)]
        self._set(self._read([name for name in outside_layers if name not in streamed]))

    def _is_before_head(self, module: nn.Module) -> bool:
        return self._head_module is not None and all(each is not self._head_module for each in module.modules())

    def _require_room(self) -> None:
        sizes = {name: parameter.size for name, parameter in self.parameters.items()}
        sizes |= {name: stack.size // stack.shape[0] for name, stack in self._experts.stacks.items()}
        layer_sizes = [sum(sizes[name] for name in self._names_in(index)) for index in range(len(self.layers))]
        needed = 2 * max(layer_sizes) * torch.float32.itemsize
        free = self.device.free_bytes()
        if free is not None and free < needed:
            raise Error(f"Two layers need {needed} bytes, and {self.device.label} has {free} free. Use --device cpu.")

    def _run_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._around_layer(index, partial(forward, *arguments, **options))

    def _names_in(self, index: int) -> list[str]:
        return [name for name in self.parameters if name.startswith(self._prefixes[index : index + 1])]

    def _loaded_with(self, index: int) -> list[str]:
        return [name for name in self._names_in(index) if name not in self._experts.stacks]

    def _read_layer(self, index: int) -> dict[str, torch.Tensor]:
        return self._read(self._loaded_with(index))

    def _read(self, names: list[str]) -> dict[str, torch.Tensor]:
        return self.device.upload({name: self.parameters[name].read() for name in names})

    def _install(self, index: int, tensors: dict[str, torch.Tensor]) -> None:
        self._loaded_layer = index
        self._set(tensors)

    def _release(self) -> None:
        if self._loaded_layer is not None:
            self._experts.release()
            self._set({name: torch.empty(0, device="meta") for name in self._loaded_with(self._loaded_layer)})
            self._loaded_layer = None

    def _set(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            _replace(self.model.get_submodule(path), attribute, tensor)
            self._watching.track(name, tensor)

    def _embed(self, name: str, module: nn.Embedding, forward: Callable[..., Any], ids: torch.Tensor) -> torch.Tensor:
        """Read only the rows that the batch uses."""
        used, places = torch.unique(ids.cpu(), return_inverse=True)
        rows = take(self.parameters[name].pieces[0], -2, used.numpy()).floats(0, len(used))
        weight = torch.from_numpy(rows).to(ids.device)
        _replace(module, "weight", weight.requires_grad_(torch.is_grad_enabled()))
        module.padding_idx = None
        if self._watching.watcher:
            self._watching.watcher.looked_up(name, module.weight)
        embedded: torch.Tensor = forward(places.to(ids.device))
        return embedded

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        watcher = self._watching.watcher
        logits = self._at_head(watcher.before(self.head_name, 0, hidden) if watcher else hidden)
        if watcher:
            watcher.after(self.head_name, 0, logits)
        return logits

    def _whole_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._with_bias(times_head(hidden, self.parameters[self.head_name].pieces[0]), hidden)

    def _with_bias(self, logits: torch.Tensor, _hidden: torch.Tensor) -> torch.Tensor:
        bias: torch.Tensor | None = getattr(self._head_module, "bias", None)
        return logits if bias is None else logits + bias


def _stop_at_head(hidden: torch.Tensor) -> torch.Tensor:
    raise _HeadReached(hidden)


def _without_attention_weights(_module: nn.Module, _inputs: Any, result: Any) -> Any:
    """A layer holds them unused until it returns, and with experts many batches wait within a layer."""
    has_weights = isinstance(result, tuple) and len(result) > 1 and getattr(result[1], "ndim", 0) == 4
    return (result[0], None, *result[2:]) if has_weights else result


def _named_layers(model: nn.Module, lists: int) -> dict[str, nn.Module]:
    """The layers in the order that they run: the members of the model's first few outermost lists."""
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_in_a_layer = any(name.startswith(f"{layer}.") for layer in layers)
        if isinstance(module, nn.ModuleList) and not is_in_a_layer:
            layers |= {f"{name}.{index}": layer for index, layer in enumerate(module)}
            lists -= 1
            if not lists:
                break
    return layers


def _replace(module: nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    """Set a parameter or buffer to a plain tensor, which `setattr` would refuse for a parameter."""
    holder: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    holder[attribute] = tensor
