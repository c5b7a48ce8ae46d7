"""Pass all the text through one layer, free it, and go on to the next, which was read meanwhile.

Each batch runs the model's own `forward` in a greenlet, which pauses before every layer. So nothing here knows what
an architecture passes from layer to layer.
"""

import contextlib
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
from .skeleton import empty_model
from .watching import Watcher, Watching

HEAD = "lm_head.weight"


class _HeadReached(Exception):
    pass


class LayerRunner:
    def __init__(self, source: SourceModel, device: Device) -> None:
        self.device, self.is_encoder = device, source.is_encoder
        self.model = empty_model(source)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        self.parameters = {
            name: find_parameter(name, it, source.taken, source.model_type) for name, it in shapes.items()
        }
        lists = ((name, module) for name, module in self.model.named_modules() if isinstance(module, nn.ModuleList))
        self._prefix, self.layers = next(lists)
        self._watching = Watching()
        self._current: int | None = None
        self._wants_logits = True
        self._before_layer: Callable[[int, Callable[[], Any]], Any] = lambda _index, forward: forward()
        self._take_over()
        self._require_room()

    def outputs(
        self,
        batches: Sequence[torch.Tensor],
        *,
        watcher: Watcher | None = None,
        after_layer: Callable[[], None] | None = None,
        logits: bool = True,
        progress: Progress | None = None,
    ) -> Iterator[torch.Tensor]:
        """Each batch's logits, or an encoder's last states. With no `logits`, the head's input is only watched."""
        driver, count = getcurrent(), len(self.layers)

        def pause(index: int, forward: Callable[[], Any]) -> Any:
            driver.switch()
            result = forward()
            if index == count - 1:
                driver.switch()
            return result

        self._before_layer, self._wants_logits = pause, logits
        passes = [greenlet(partial(self._forward, batch)) for batch in batches]
        with ThreadPoolExecutor(1) as reader, self._guarded():
            upcoming: Future[dict[str, torch.Tensor]] = reader.submit(self._read_layer, 0)
            for each in passes:
                self._resume(each, watcher)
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
                if (output := self._resume(each, watcher)) is not None:
                    yield output
            if after_layer:
                after_layer()

    def backpropagate(
        self, batch: torch.Tensor, watcher: Watcher, loss: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Only each layer's input is kept. On the way back the layer is read and run again."""

        def loaded(index: int, forward: Callable[[], Any]) -> Any:
            if self._current != index:
                self._release()
                self._install(index, self._read_layer(index))
            return forward()

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), self._watching.by(Watcher())  # the second run must take the same steps

        self._before_layer = partial(checkpoint, loaded, use_reentrant=False, context_fn=contexts)
        self._wants_logits = True
        with self._guarded(), torch.enable_grad():
            with self._watching.by(watcher):
                output = self._forward(batch)
            assert output is not None
            torch.autograd.backward(loss(output))

    def _resume(self, paused: greenlet, watcher: Watcher | None) -> Any:
        with torch.no_grad(), self._watching.by(watcher):
            return paused.switch()

    def _forward(self, batch: torch.Tensor) -> torch.Tensor | None:
        with contextlib.suppress(_HeadReached):
            result = self.model(input_ids=batch.to(self.device.place), use_cache=False)
            output: torch.Tensor = result.last_hidden_state if self.is_encoder else result.logits
            return output
        return None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise Error(f"{self.device.label} ran out of memory. Use fewer --chunks, or --device cpu.") from error
        finally:
            self._release()
            self.device.flush_cache()

    def _take_over(self) -> None:
        """Route the layers, the embeddings and the head through us. The little that is left stays loaded."""
        streamed = {HEAD}
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Embedding):
                streamed.add(f"{name}.weight")
                _replace(module, "weight", torch.empty(0, device=self.device.place))  # a model may ask where it is
                module.forward = partial(self._embed, f"{name}.weight", module, module.forward)  # type: ignore[method-assign]
        if not self.is_encoder:
            self.model.lm_head.forward = self._head
        names = [name for name in self.parameters if name not in streamed and not name.startswith(f"{self._prefix}.")]
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device.place))
        self._set(self.device.upload({name: self.parameters[name].read() for name in names}))

    def _require_room(self) -> None:
        sizes = (
            sum(4 * it.rows * it.row_length for name in self._names_in(index) for it in self.parameters[name].pieces)
            for index in range(len(self.layers))
        )
        needed, free = 2 * max(sizes), self.device.free_bytes()
        if free is not None and free < needed:
            raise Error(f"Two layers need {needed} bytes, and {self.device.label} has {free} free. Use --device cpu.")

    def _run_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._before_layer(index, lambda: forward(*arguments, **options))

    def _names_in(self, index: int) -> list[str]:
        return [name for name in self.parameters if name.startswith(f"{self._prefix}.{index}.")]

    def _read_layer(self, index: int) -> dict[str, torch.Tensor]:
        return self.device.upload({name: self.parameters[name].read() for name in self._names_in(index)})

    def _install(self, index: int, tensors: dict[str, torch.Tensor]) -> None:
        self._current = index
        self._set(tensors)

    def _release(self) -> None:
        if self._current is not None:
            self.device.finish()
            self._set({name: torch.empty(0, device="meta") for name in self._names_in(self._current)})
            self._current = None

    def _set(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            _replace(self.model.get_submodule(path), attribute, tensor)
            self._watching.track(name, tensor)

    def _embed(self, name: str, module: nn.Embedding, forward: Callable[..., Any], ids: torch.Tensor) -> torch.Tensor:
        """Read only the rows that the batch uses."""
        used, places = torch.unique(ids.cpu(), return_inverse=True)
        rows = take(self.parameters[name].pieces[0], -2, used.numpy()).floats(0, len(used))
        _replace(module, "weight", torch.from_numpy(rows).to(ids.device).requires_grad_(torch.is_grad_enabled()))
        module.padding_idx = None
        if self._watching.watcher:
            self._watching.watcher.looked_up(name, module.weight)
        embedded: torch.Tensor = forward(places.to(ids.device))
        return embedded

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The head can be larger than several layers, so it is read a piece at a time."""
        source, watcher = self.parameters[HEAD].pieces[0], self._watching.watcher
        if watcher:
            hidden = watcher.before(HEAD, 0, hidden)
        if not self._wants_logits:
            raise _HeadReached
        multiply = partial(checkpoint, _times_rows, use_reentrant=False) if hidden.requires_grad else _times_rows
        logits = torch.cat([multiply(hidden, source, *span) for span in row_spans(source, types.F32)], dim=-1)
        if watcher:
            watcher.after(HEAD, 0, logits)
        return logits


def _times_rows(hidden: torch.Tensor, source: Source, start: int, stop: int) -> torch.Tensor:
    return hidden @ torch.from_numpy(source.floats(start, stop)).to(hidden.device).T


def _replace(module: nn.Module, attribute: str, tensor: torch.Tensor) -> None:
    holder: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    holder[attribute] = tensor
