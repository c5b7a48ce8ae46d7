"""transformers' model for a checkpoint, with weights that are read when they are needed and freed after."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import PreTrainedModel

from gguf_tools.common.errors import Error
from gguf_tools.tensors.operations import take

from ..opening.mapped import SourceModel
from .devices import Device
from .experts import Turn
from .hadamard import hook_mode_for
from .head import Head
from .latent import EXPANSION
from .loader import LayerLoader, set_tensor
from .matmuls import product
from .parameters import Parameter, find_parameter
from .skeleton import empty_model, fuse_attention, has_classifier

Scored: TypeAlias = Callable[[torch.Tensor], None]  # is given a batch's scores, by a reranker or another classifier
AroundLayer: TypeAlias = Callable[[int, partial[Any]], Any]  # is given a layer's number and its call, and makes that


class _HeadReached(Exception):
    """Ends a forward pass at the head. Its argument is the head's input."""


class StreamedModel:
    """Intercepts the layers, the embeddings and the head of transformers' `module`. Call it inside `streaming`.

    Unless it `is_exact`, it takes the faster matmuls of `matmuls.py`, and fused attention.
    Raises `Error` if transformers cannot build the model, or two layers do not fit on the device.
    """

    def __init__(
        self, source: SourceModel, device: Device, replaced: Mapping[str, Parameter] | None, is_exact: bool
    ) -> None:
        self.device, self._source = device, source
        self.module = empty_model(source)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.module.state_dict().items()}
        shapes = {name: shape for name, shape in shapes.items() if not name.endswith(source.in_transformers.computed)}
        self.parameters = {name: find_parameter(name, shape, source) for name, shape in shapes.items()}
        self._head = None if source.is_encoder else self.module.get_output_embeddings()
        heads = (name for name, module in self.module.named_modules() if module is self._head)
        self.head_name = f"{next(heads, 'lm_head')}.weight"
        self._has_both_sides = source.in_transformers.is_encoder_decoder and not source.is_encoder
        named_layers = _named_layers(self.module, lists=2 if self._has_both_sides else 1)
        self.layers = list(named_layers.values())
        self.mode = hook_mode_for(source.folded, self.parameters, device.place)
        self.mode.is_exact = is_exact
        if not (is_exact or any(name.endswith(EXPANSION) for name in shapes)):  # hooks see into latent attention
            fuse_attention(self.module)
        self.parameters |= replaced or {}  # only now, since the checkpoint's own weights tell which are folded
        self.loader = LayerLoader(self.module, named_layers, self.parameters, device, self.mode)
        self._around_layer: AroundLayer = self.run_layer
        self._stops_at_head = False
        self._piece: torch.Tensor | None = None  # while set, the head gives it, and the layers do not run again
        self._stack_results: dict[nn.Module, Any] = {}
        self._states = torch.empty(0)  # what a classifier's head was last given
        self._intercept_modules()

    @contextlib.contextmanager
    def streaming(
        self,
        around_layer: AroundLayer | None = None,
        wait_for_expert: Callable[[Turn], object] | None = None,
        *,
        stops_at_head: bool = False,
    ) -> Iterator[None]:
        """By default, each layer and each expert is read when the model reaches it. All are freed at the end."""
        self._around_layer, self._stops_at_head = around_layer or self.run_layer, stops_at_head
        self.loader.experts.wait_for = wait_for_expert or self.loader.experts.load
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise Error(f"{self.device.label} ran out of memory. Use fewer --chunks, or --device cpu.") from error
        finally:
            self.loader.release()
            self._stack_results = {}
            self.device.flush_cache()

    def run_layer(self, index: int, forward: Callable[[], Any]) -> Any:
        """Load a layer, unless it is loaded, and run it."""
        self.loader.load(index)
        return forward()

    def forward(self, batch: torch.Tensor, scored: Scored | None = None) -> torch.Tensor:
        """The logits, or the head's input if it stops there; for an encoder or a classifier, the last hidden states."""
        inputs = {"input_ids": batch.to(self.device.place)}
        if self._has_both_sides:
            inputs["decoder_input_ids"] = inputs["input_ids"].clone()
            inputs["decoder_input_ids"][:, 0] = self._source.config.get("decoder_start_token_id") or 0
        try:
            result = self.module(**inputs, use_cache=False)
        except _HeadReached as reached:
            hidden: torch.Tensor = reached.args[0]
            return hidden
        if has_classifier(self._source):
            if scored:
                scored(result.logits)
            return self._states
        output: torch.Tensor = result.last_hidden_state if self._source.is_encoder else result.logits
        return output

    def finish(self, batch: torch.Tensor, hidden: torch.Tensor, scored: Scored | None) -> Iterator[torch.Tensor]:
        """The outputs of the latest `forward` that stopped at the head, a few tokens at a time.

        A model may cap or scale what its head gives, so its own code finishes each piece, without its layers.
        """
        if self._head is None:
            yield hidden
            return
        for piece in self._head_weight().logits_in_pieces(hidden):
            self._piece = piece
            try:
                with torch.no_grad():
                    logits = self.forward(batch)
            finally:
                self._piece = None
            yield logits
        if scored and self._source.scores:
            scored(logits[:, -1, list(self._source.scores.tokens)])

    def _intercept_modules(self) -> None:
        """The little that is no layer, embedding or head stays loaded."""
        streamed, place = {self.head_name}, self.device.place
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._layer_forward, index, layer.forward)
        for name, module in self.module.named_modules():
            if isinstance(module, nn.Embedding):
                streamed.add(f"{name}.weight")
                set_tensor(module, "weight", torch.empty(0, device=place))  # a model may ask where it is
                module.forward = partial(self._embedding_forward, f"{name}.weight", module, module.forward)  # type: ignore[method-assign]
            elif isinstance(module, PreTrainedModel) and self._head is not None and self._head not in module.modules():
                module.forward = partial(self._stack_forward, module, module.forward)
            elif self.loader.experts.stacks and type(module).__name__.endswith("Attention"):
                module.register_forward_hook(_without_attention_weights)
        if has_classifier(self._source):
            self.module.base_model.register_forward_hook(self._keep_states)
        if self._head is not None:
            self._head.forward = self._head_forward
            set_tensor(self._head, "weight", torch.empty(0, device=place))  # a model may ask for its dtype
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(place))
        outside_layers = [name for name in self.parameters if not self.loader.is_in_a_layer(name)]
        self.loader.load_for_good([name for name in outside_layers if name not in streamed])

    def _layer_forward(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._around_layer(index, partial(forward, *arguments, **options))

    def _stack_forward(self, stack: nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._piece is None:
            self._stack_results[stack] = forward(*arguments, **options)
        return self._stack_results[stack]

    def _embedding_forward(self, name: str, module: nn.Embedding, forward: Callable[..., Any], ids: Any) -> Any:
        """Read only the rows that the batch uses."""
        used, places = torch.unique(ids.cpu(), return_inverse=True)
        rows = take(self.parameters[name].pieces[0], -2, used.numpy()).floats(0, len(used))
        set_tensor(module, "weight", torch.from_numpy(rows).to(ids.device).requires_grad_(torch.is_grad_enabled()))
        module.padding_idx = None
        if self.mode.hook:
            self.mode.hook.looked_up(name, module.weight)
        return forward(places.to(ids.device))

    def _head_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hook, logits = self.mode.hook, self._piece
        hidden = hook.before(self.head_name, 0, hidden) if hook else hidden
        if logits is None:
            if self._stops_at_head:
                raise _HeadReached(hidden)
            logits = self._head_weight().logits(hidden)
        if (bias := getattr(self._head, "bias", None)) is not None:
            logits = logits + bias
        return hook.after(self.head_name, 0, logits) if hook else logits

    def _head_weight(self) -> Head:
        multiply = torch.matmul if self.mode.is_exact else product
        return Head(self.parameters[self.head_name].pieces[0], self.loader.weights, multiply)

    def _keep_states(self, _stack: nn.Module, _inputs: Any, result: Any) -> None:
        self._states = result.last_hidden_state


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
