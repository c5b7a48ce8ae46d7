"""Encode each matrix once its Hessian is complete. This is where the methods are put together."""

import itertools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor
from functools import partial

import torch

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.planning.plan import PlannedTensor
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.names import without_layer

from ..measuring.fisher import BAND, Fisher
from ..measuring.hessians import Hessian, Hessians
from ..measuring.prepared import Prepared
from ..running.hooks import ForwardHook
from . import damping, gptq, yaqa
from .outputs import outputs_of_rows
from .scratch_weights import ScratchWeight

_WEIGHTS_AT_ONCE = 1 << 23
_RIDGES = (0.03, 0.3, 3, 300)  # times the Hessian's mean diagonal; the last is about rounding to nearest
_READ_SINKS = {f"attn_{part}.weight" for part in ("q", "k", "v", "qkv", "q_a", "kv_a_mqa", "kv_b")}
_FED_AS_THE_ROUTER = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight")


class LayerEncoder(ForwardHook):
    """Encodes matrices, and frees their Hessians. It keeps the last factorization, since Q, K and V share theirs.

    `fisher` is needed only if one of the weights `uses_yaqa`.
    """

    def __init__(self, weights: list[ScratchWeight], prepared: Prepared, fisher: Fisher | None, threads: Executor):
        self._weights, self._prepared, self._fisher, self._threads = weights, prepared, fisher, threads
        self._latest: dict[tuple[Hessian, InputTransform | None, float], gptq.BlockLdl] = {}
        of_attention = {site.parameter for name, site in prepared.sites.items() if without_layer(name) in _READ_SINKS}
        self._hessians = Hessians({weight.site.parameter for weight in weights} | prepared.routers, of_attention)
        self._with_input_scales: dict[str, list[ScratchWeight]] = {}
        for weight in weights:
            if weight.tensor.input_scales:
                self._with_input_scales.setdefault(weight.site.parameter, []).append(weight)

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Add these inputs to the Hessians, and to what the input scales must cover."""
        for weight in self._with_input_scales.get(name, ()) if inputs.numel() else ():
            weight.observe(expert, inputs)
        return self._hessians.before(name, expert, inputs)

    def encode_expert(self, parameters: Collection[str], expert: int) -> None:
        """Encode one expert's matrices of these parameters."""
        self._encode_all([(it, expert) for it in self._weights if it.site.parameter in parameters])
        self._hessians.drop(parameters, expert)

    def encode_layer(self) -> None:
        """Encode what is left of each weight that has seen a token."""
        seen = {parameter for parameter, _ in self._hessians.found}
        begun = [w for w in self._weights if w.site.parameter in seen or len(w.experts_left) < w.site.source.matrices]
        self._encode_all([(weight, expert) for weight in begun for expert in weight.experts_left])
        self._hessians.clear()
        self._latest = {}

    def _encode_all(self, matrices: list[tuple[ScratchWeight, int]]) -> None:
        """Those that need the same factorization follow each other."""
        queues: dict[tuple[Hessian | None, InputTransform | None], list[tuple[ScratchWeight, int]]] = {}
        for weight, expert in matrices:
            if expert in weight.experts_left:
                hessian = self._hessians.found.get((weight.site.parameter, expert)) or self._routers_hessian(weight)
                queues.setdefault((hessian, weight.transform), []).append((weight, expert))
        for (hessian, _), queue in queues.items():
            for weight, expert in queue:
                weight.write(expert, self._blocks(weight, expert, hessian))

    def _routers_hessian(self, weight: ScratchWeight) -> Hessian | None:
        """The Hessian of the layer's router, if this is a stack of experts that take the same input."""
        prepared, site = self._prepared, weight.site
        if without_layer(weight.tensor.name) not in _FED_AS_THE_ROUTER or site.parameter in prepared.folded:
            return None
        for (parameter, _), hessian in self._hessians.found.items():
            if parameter in prepared.routers and hessian.width == site.source.row_length:
                return hessian
        return None

    def _factorized(self, hessian: Hessian, weight: ScratchWeight, expert: int, ridge: float) -> gptq.BlockLdl:
        key = hessian, weight.transform, ridge
        if key not in self._latest:
            self._latest = {}  # before the next one is made
            device = self._prepared.runner.device
            self._latest[key] = gptq.block_ldl(self._damped(hessian, weight, expert, ridge), device)
        return self._latest[key]

    def _damped(self, hessian: Hessian, weight: ScratchWeight, expert: int, ridge: float) -> torch.Tensor:
        matrix = damping.damped(hessian, self._routers_hessian(weight), weight.site)
        if weight.transform:
            damping.transformed(matrix, weight.transform, expert)
        matrix.diagonal().add_(ridge * matrix.diagonal().mean())
        return matrix

    def _blocks(self, weight: ScratchWeight, expert: int, hessian: Hessian | None) -> Iterator[Bytes]:
        """The blocks of one expert's matrix, some rows at a time. It has no `hessian` if no token reached it."""
        source = weight.tensor.source
        outputs = outputs_of_rows(weight.site, 0) if weight.tensor.uses_yaqa else None
        first, step = expert * source.matrix_rows, max(_WEIGHTS_AT_ONCE // source.row_length // BAND, 1) * BAND
        for start in range(0, source.matrix_rows, step):
            stop = min(start + step, source.matrix_rows)
            rows = source.floats(first + start, first + stop) / weight.divisor(expert)
            if hessian is None:
                yield gptq.GptqQuantizer(weight.tensor, None, self._threads).encode(rows, rows)[0]
                continue
            bands = []
            if outputs is not None:
                assert self._fisher
                bands = yaqa.bands_of(self._fisher, weight.site.parameter, outputs[start:stop])
            yield self._within_the_limit(weight.tensor, rows, bands, partial(self._factorized, hessian, weight, expert))

    def _within_the_limit(
        self,
        tensor: PlannedTensor,
        rows: Floats,
        bands: list[list[yaqa.RowStep]],
        ldl_with: Callable[[float], gptq.BlockLdl],
    ) -> Bytes:
        """Rows that stray further than gguf-verify allows are encoded again, with a ridge and without YAQA."""

        def attempt(ridge: float) -> Bytes:
            encode = gptq.GptqQuantizer(tensor, ldl_with(ridge), self._threads).encode
            uses_yaqa = bands and not ridge
            return yaqa.encode_in_steps(rows, bands, tensor.type, encode) if uses_yaqa else encode(rows, rows)[0]

        best = attempt(0)
        attempts = itertools.chain([best], map(attempt, _RIDGES))
        # If none helps, the weights are too small for the type's scales, which gguf-verify allows for.
        return next((it for it in attempts if gptq.is_near_enough(rows, it, tensor.type)), best)
