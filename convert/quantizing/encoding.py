"""Encode each matrix once its Hessian is complete. This is where the methods are put together."""

from collections.abc import Collection, Iterator
from concurrent.futures import Executor

import torch

from gguf_tools.common.arrays import Bytes
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.names import without_layer

from ..measuring.fisher import BAND, Fisher
from ..measuring.hessians import Hessian, Hessians
from ..measuring.prepared import Prepared
from . import damping, gptq, yaqa
from .outputs import outputs_of_rows
from .scratch_weights import ScratchWeight

_WEIGHTS_AT_ONCE = 1 << 23
_READ_SINKS = {f"attn_{part}.weight" for part in ("q", "k", "v", "qkv", "q_a", "kv_a_mqa", "kv_b")}
_FED_AS_THE_ROUTER = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight")


class LayerEncoder:
    """Encodes matrices, and frees their Hessians. It keeps the last factorization, since Q, K and V share theirs.

    `fisher` is needed only if one of the weights `uses_yaqa`.
    """

    def __init__(self, weights: list[ScratchWeight], prepared: Prepared, fisher: Fisher | None, threads: Executor):
        self._weights, self._prepared, self._fisher, self._threads = weights, prepared, fisher, threads
        self._latest: dict[tuple[Hessian, InputTransform | None], gptq.BlockLdl] = {}
        of_attention = {site.parameter for name, site in prepared.sites.items() if without_layer(name) in _READ_SINKS}
        self.hessians = Hessians({weight.site.parameter for weight in weights} | prepared.routers, of_attention)

    def encode_expert(self, parameters: Collection[str], expert: int) -> None:
        """Encode one expert's matrices of these parameters."""
        self._encode_all([(it, expert) for it in self._weights if it.site.parameter in parameters])
        self.hessians.drop(parameters, expert)

    def encode_layer(self) -> None:
        """Encode what is left of each weight that has seen a token."""
        seen = {parameter for parameter, _ in self.hessians.found}
        begun = [w for w in self._weights if w.site.parameter in seen or len(w.experts_left) < w.site.source.matrices]
        self._encode_all([(weight, expert) for weight in begun for expert in weight.experts_left])
        self.hessians.clear()
        self._latest = {}

    def _encode_all(self, matrices: list[tuple[ScratchWeight, int]]) -> None:
        """Those that need the same factorization follow each other."""
        queues: dict[tuple[Hessian | None, InputTransform | None], list[tuple[ScratchWeight, int]]] = {}
        for weight, expert in matrices:
            if expert in weight.experts_left:
                hessian = self.hessians.found.get((weight.site.parameter, expert)) or self._routers_hessian(weight)
                queues.setdefault((hessian, weight.transform), []).append((weight, expert))
        for (hessian, _), queue in queues.items():
            for weight, expert in queue:
                weight.write(expert, self._blocks(weight, expert, self._factorized(hessian, weight, expert)))

    def _routers_hessian(self, weight: ScratchWeight) -> Hessian | None:
        """The Hessian of the layer's router, if this is a stack of experts that take the same input."""
        prepared, site = self._prepared, weight.site
        if without_layer(weight.tensor.name) not in _FED_AS_THE_ROUTER or site.parameter in prepared.folded:
            return None
        for (parameter, _), hessian in self.hessians.found.items():
            if parameter in prepared.routers and hessian.width == site.source.row_length:
                return hessian
        return None

    def _factorized(self, hessian: Hessian | None, weight: ScratchWeight, expert: int) -> gptq.BlockLdl | None:
        if hessian is None:  # no token reached this expert
            return None
        key = hessian, weight.transform
        if key not in self._latest:
            self._latest = {}  # before the next one is made
            self._latest[key] = gptq.block_ldl(self._damped(hessian, weight, expert), self._prepared.runner.device)
        return self._latest[key]

    def _damped(self, hessian: Hessian, weight: ScratchWeight, expert: int) -> torch.Tensor:
        matrix = damping.damped(hessian, self._routers_hessian(weight), weight.site)
        return damping.transformed(matrix, weight.transform, expert) if weight.transform else matrix

    def _blocks(self, weight: ScratchWeight, expert: int, ldl: gptq.BlockLdl | None) -> Iterator[Bytes]:
        """The blocks of one expert's matrix, some rows at a time."""
        source, kind = weight.tensor.source, weight.tensor.type
        encode = gptq.GptqQuantizer(weight.tensor, ldl, self._threads).encode
        outputs = outputs_of_rows(weight.site, 0) if ldl and weight.tensor.uses_yaqa else None
        first, step = expert * source.matrix_rows, max(_WEIGHTS_AT_ONCE // source.row_length // BAND, 1) * BAND
        for start in range(0, source.matrix_rows, step):
            stop = min(start + step, source.matrix_rows)
            rows = source.floats(first + start, first + stop) / weight.divisor(expert)
            bands = []
            if outputs is not None:
                assert self._fisher
                bands = yaqa.bands_of(self._fisher, weight.site.parameter, outputs[start:stop])
            yield yaqa.encode_in_steps(rows, bands, kind, encode) if bands else encode(rows, rows)[0]
