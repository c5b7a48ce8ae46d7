"""Pass all the text through one layer, free it, and go on to the next, which was read meanwhile.

Each batch runs the model's own `forward` in a greenlet, which pauses before every layer. So nothing here knows what
an architecture passes from layer to layer.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn
from torch.utils.checkpoint import checkpoint

from gguf_tools.common.errors import Error
from gguf_tools.container import types
from gguf_tools.options import Progress
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import Source, row_spans

from ..drafts.mapped import SourceModel
from .devices import Device
from .parameters import find_parameter
from .skeleton import empty_model, has_classifier
from .watching import Watcher, Watching

logger = logging.getLogger(__name__)


class _HeadReached(Exception):
    """Ends a forward pass whose logits nobody wants."""


class LayerRunner:
    """transformers' model for a checkpoint, with at most two layers' weights in memory.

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
        self._loaded_layer: int | None = None
        self._wants_logits = True
        self._around_layer: Callable[[int, Callable[[], Any]], Any] = lambda _index, forward: forward()
        self._intercept_modules()
        self._require_room()

    def outputs(
        self,
        batches: Sequence[torch.Tensor],
        *,
        watcher: Watcher | None = None,
        after_layer: Callable[[], None] | None = None,
        logits: bool = True,
        progress: Progress | None = None,
        scored: Callable[[torch.Tensor], None] | None = None,
    ) -> Iterator[torch.Tensor]:
        """Run the batches, and yield each one's logits, or an encoder's last hidden states.

        `watcher` sees every matmul. `after_layer` is called when all batches have passed a layer, and once more after
        the head. Without `logits`, the head's input is watched but not multiplied, so a decoder yields nothing.
        `scored` is given each batch's scores, if the model is a reranker or another classifier.

        An encoder-decoder reads each batch, and then predicts it from the start token and all its tokens but the first.
        """
        driver = getcurrent()
        count = len(self.layers)
        logger.info("Running %d chunks through %d layers on %s", len(batches), count, self.device.label)

        def pause(index: int, forward: Callable[[], Any]) -> Any:
            driver.switch()  # until this layer's weights are loaded
            result = forward()
            if index == count - 1:
                driver.switch()  # so that only one batch's logits are in memory at a time
            return result

        self._around_layer = pause
        self._wants_logits = logits
        passes = [greenlet(partial(self._forward, batch, scored)) for batch in batches]
        with ThreadPoolExecutor(1) as reader, self._guarded():
            upcoming: Future[dict[str, torch.Tensor]] = reader.submit(self._read_layer, 0)
            for each in passes:
                self._resume(each, watcher)  # through the embedding, up to the first layer
            for index in range(count):
                self._install(index, upcoming.result())
                upcoming = reader.submit(self._read_layer, index + 1)
                for each in passes:
                    self._resume(each, watcher)
                self._release()
                if after_layer:
                    after_layer()
                if progress:
                    progress(index + 1, count)
            for each in passes:
                output = self._resume(each, watcher)  # through the final norm and the head
                if output is not None:
                    yield output
            if after_layer:
                after_layer()

    def watch(
        self,
        batches: Sequence[torch.Tensor],
        watcher: Watcher,
        *,
        after_layer: Callable[[], None] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Run the batches only for what `watcher` gathers. The arguments are those of `outputs`."""
        for _ in self.outputs(batches, watcher=watcher, after_layer=after_layer, logits=False, progress=progress):
            pass

    def backpropagate(
        self, batch: torch.Tensor, watcher: Watcher, loss: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Run one batch forward under `watcher`, and then back from the `loss` of its logits.

        The watcher gets the gradients by hooking the outputs that it sees. Only each layer's input is kept: on the way
        back the layer is read and run again.
        """

        def loaded(index: int, forward: Callable[[], Any]) -> Any:
            if self._loaded_layer != index:
                self._release()
                self._install(index, self._read_layer(index))
            return forward()

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), self._watching.by(Watcher())  # the second run must take the same steps

        self._around_layer = partial(checkpoint, loaded, use_reentrant=False, context_fn=contexts)
        self._wants_logits = True
        with self._guarded(), torch.enable_grad():
            with self._watching.by(watcher):
                output = self._forward(batch)
            assert output is not None
            torch.autograd.backward(loss(output))

    def _resume(self, paused: greenlet, watcher: Watcher | None) -> Any:
        with torch.no_grad(), self._watching.by(watcher):
            return paused.switch()

    def _forward(
        self, batch: torch.Tensor, scored: Callable[[torch.Tensor], None] | None = None
    ) -> torch.Tensor | None:
        inputs = {"input_ids": batch.to(self.device.place)}
        if self._decoder_start is not None:
            inputs["decoder_input_ids"] = inputs["input_ids"].clone()
            inputs["decoder_input_ids"][:, 0] = self._decoder_start
        try:
            result = self.model(**inputs, use_cache=False)
        except _HeadReached:
            return None
        if scored and self._scores:
            scored(result.logits if self._has_classifier else result.logits[:, -1, list(self._scores.tokens)])
        if self._has_classifier:
            return self._states
        output: torch.Tensor = result.last_hidden_state if self.is_encoder else result.logits
        return output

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

    def _require_room(self) -> None:
        layer_sizes = [
            sum(self.parameters[name].size for name in self._names_in(index)) for index in range(len(self.layers))
        ]
        needed = 2 * max(layer_sizes) * torch.float32.itemsize
        free = self.device.free_bytes()
        if free is not None and free < needed:
            raise Error(f"Two layers need {needed} bytes, and {self.device.label} has {free} free. Use --device cpu.")

    def _run_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._around_layer(index, lambda: forward(*arguments, **options))

    def _names_in(self, index: int) -> list[str]:
        return [name for name in self.parameters if name.startswith(self._prefixes[index : index + 1])]

    def _read_layer(self, index: int) -> dict[str, torch.Tensor]:
        return self._read(self._names_in(index))

    def _read(self, names: list[str]) -> dict[str, torch.Tensor]:
        return self.device.upload({name: self.parameters[name].read() for name in names})

    def _install(self, index: int, tensors: dict[str, torch.Tensor]) -> None:
        self._loaded_layer = index
        self._set(tensors)

    def _release(self) -> None:
        if self._loaded_layer is not None:
            self.device.finish()
            self._set({name: torch.empty(0, device="meta") for name in self._names_in(self._loaded_layer)})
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
        """The head can be larger than several layers, so it is read a piece at a time."""
        source = self.parameters[self.head_name].pieces[0]
        watcher = self._watching.watcher
        if watcher:
            hidden = watcher.before(self.head_name, 0, hidden)
        if not self._wants_logits:
            raise _HeadReached
        multiply = partial(checkpoint, _times_rows, use_reentrant=False) if hidden.requires_grad else _times_rows
        logits = torch.cat([multiply(hidden, source, *span) for span in row_spans(source, types.F32)], dim=-1)
        if self._head_module is not None and self._head_module.bias is not None:
            logits = logits + self._head_module.bias
        if watcher:
            watcher.after(self.head_name, 0, logits)
        return logits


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


def _times_rows(hidden: torch.Tensor, source: Source, start: int, stop: int) -> torch.Tensor:
    return hidden @ torch.from_numpy(source.floats(start, stop)).to(hidden.device).T


def _replace(module: nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    """Set a parameter or buffer to a plain tensor, which `setattr` would refuse for a parameter."""
    holder: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    holder[attribute] = tensor
