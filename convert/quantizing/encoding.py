"""Encode each matrix once its Hessian is complete. This is where the methods are put together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gguf_tools.container.types import F32
from gguf_tools.tensors.input_transform import InputTransform
from gguf_tools.tensors.names import without_layer
from gguf_tools.tensors.sources import JOB_BYTES, Source
from gguf_tools.writing.jobs import encode_rows

from ..measuring.fisher import BAND, Fisher
from ..measuring.hessians import Hessian, Hessians
from ..measuring.prepared import Prepared
from ..running.hooks import ForwardHook
from ..running.parameters import read_rows
from . import damping, gptq, yaqa
from .ldl import BlockLdl, block_ldl
from .outputs import outputs_of_rows
from .scratch_weights import ScratchWeight

_BYTES_FOR_A_WEIGHT = 64  # while it is encoded
_BYTES_FOR_A_ROW = 128 << 10  # in the search on a device, where all trials of a span are held at once
_BYTES_FOR_A_HESSIANS_ELEMENT = 16
_RIDGES = (0.03, 0.3, 3, 300)  # times the Hessian's mean diagonal; the last is about rounding to nearest
_READ_SINKS = {f"attn_{part}.weight" for part in ("q", "k", "v", "qkv", "q_a", "kv_a_mqa", "kv_b")}
_FED_AS_THE_ROUTER = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight")


class _Stack(NamedTuple):
    """Some experts of a weight, which are encoded together."""

    weight: ScratchWeight
    experts: tuple[int, ...]
    hessians: tuple[Hessian, ...]

    def only(self, at: int) -> "_Stack":
        return _Stack(self.weight, (self.experts[at],), (self.hessians[at],))


class LayerEncoder(ForwardHook):
    """Encodes matrices, and frees their Hessians. It keeps the last factorization, since Q, K and V share theirs.

    `fisher` is needed only if one of the weights `uses_yaqa`.
    """

    def __init__(self, weights: list[ScratchWeight], prepared: Prepared, fisher: Fisher | None, threads: Executor):
        self._weights, self._prepared, self._fisher, self._threads = weights, prepared, fisher, threads
        self._latest: dict[tuple[tuple[Hessian, ...], InputTransform | None, float], BlockLdl] = {}
        self._device = prepared.runner.device
        self._passed: dict[frozenset[str], list[int]] = {}  # experts that wait for a stack to fill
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
        """Encode one expert's matrices of these parameters, at once or with those of the next experts."""
        weights = [it for it in self._weights if it.site.parameter in parameters]
        passed = self._passed.setdefault(frozenset(parameters), [])
        passed.append(expert)
        if len(passed) >= min(map(self._experts_at_once, weights), default=1):
            self._encode_all(dict.fromkeys(weights, passed))
            while passed:
                self._hessians.drop(parameters, passed.pop())

    def encode_layer(self) -> None:
        """Encode what is left of each weight that has seen a token."""
        seen = {parameter for parameter, _ in self._hessians.found}
        begun = [w for w in self._weights if w.site.parameter in seen or len(w.experts_left) < w.site.source.matrices]
        self._encode_all({weight: sorted(weight.experts_left) for weight in begun})
        self._hessians.clear()
        self._latest, self._passed = {}, {}

    def _encode_all(self, experts_of: Mapping[ScratchWeight, Sequence[int]]) -> None:
        """Stacks that need the same factorization follow each other."""
        queues: dict[tuple[tuple[Hessian, ...], InputTransform | None], list[_Stack]] = {}
        for weight, experts in experts_of.items():
            reached = {}
            for expert in filter(weight.experts_left.__contains__, experts):
                if found := self._hessians.found.get((weight.site.parameter, expert)) or self._routers_hessian(weight):
                    reached[expert] = found
                else:
                    self._round_to_nearest(weight, expert)
            numbers, step = tuple(reached), self._experts_at_once(weight)
            for some in (numbers[at : at + step] for at in range(0, len(numbers), step)):
                stack = _Stack(weight, some, tuple(reached[expert] for expert in some))
                queues.setdefault((stack.hessians, weight.transform), []).append(stack)
        for queue in queues.values():
            for stack in queue:
                self._encode(stack)

    def _rows_at_once(self, weight: ScratchWeight) -> int:
        """Whole bands."""
        for_a_row = _BYTES_FOR_A_WEIGHT * weight.tensor.source.row_length
        if not self._device.is_host:
            for_a_row = max(for_a_row, _BYTES_FOR_A_ROW)
        return max(self._device.working_bytes // for_a_row // BAND, 1) * BAND

    def _experts_at_once(self, weight: ScratchWeight) -> int:
        """A CPU gains nothing from a stack."""
        source = weight.tensor.source
        hessians = self._device.working_bytes // (_BYTES_FOR_A_HESSIANS_ELEMENT * source.row_length**2)
        return 1 if self._device.is_host else max(min(self._rows_at_once(weight) // source.matrix_rows, hessians), 1)

    def _routers_hessian(self, weight: ScratchWeight) -> Hessian | None:
        """The Hessian of the layer's router, if this is a stack of experts that take the same input."""
        prepared, site = self._prepared, weight.site
        if without_layer(weight.tensor.name) not in _FED_AS_THE_ROUTER or site.parameter in prepared.folded:
            return None
        for (parameter, _), hessian in self._hessians.found.items():
            if parameter in prepared.routers and hessian.width == site.source.row_length:
                return hessian
        return None

    def _factorized(self, stack: _Stack, ridge: float) -> BlockLdl:
        key = stack.hessians, stack.weight.transform, ridge
        if key not in self._latest:
            self._latest = {}  # before the next one is made
            self._latest[key] = block_ldl(self._damped(stack, ridge), self._device)
        return self._latest[key]

    def _damped(self, stack: _Stack, ridge: float) -> Tensor:
        weight, matrices = stack.weight, []
        for expert, hessian in zip(stack.experts, stack.hessians, strict=True):
            matrix = damping.damped(hessian, self._routers_hessian(weight), weight.site)
            if weight.transform:
                damping.transformed(matrix, weight.transform, expert)
            matrix.diagonal().add_(ridge * matrix.diagonal().mean())
            matrices.append(matrix)
        return torch.stack(matrices) if len(matrices) > 1 else matrices[0][None]

    def _round_to_nearest(self, weight: ScratchWeight, expert: int) -> None:
        """As an ordinary job would, for an expert that no token reached."""
        source = weight.tensor.source

        def job(start: int) -> None:
            first = expert * source.matrix_rows
            rows = source.floats(first + start, first + min(start + _rows_in_a_job(source), source.matrix_rows))
            weight.write(expert, start, encode_rows(weight.tensor, rows / weight.divisor(expert), None))

        list(self._threads.map(job, range(0, source.matrix_rows, _rows_in_a_job(source))))
        weight.complete(expert)

    def _encode(self, stack: _Stack) -> None:
        weight, step = stack.weight, self._rows_at_once(stack.weight)
        outputs = outputs_of_rows(weight.site, 0) if weight.tensor.uses_yaqa else None
        for start in range(0, weight.tensor.source.matrix_rows, step):
            stop, bands = min(start + step, weight.tensor.source.matrix_rows), []
            if outputs is not None:
                assert self._fisher
                bands = yaqa.bands_of(self._fisher, weight.site.parameter, outputs[start:stop])
            blocks = self._within_the_limit(stack, self._read(stack, start, stop), bands)
            for expert, own in zip(stack.experts, blocks.cpu().numpy(), strict=True):
                weight.write(expert, start, own)
        for expert in stack.experts:
            weight.complete(expert)

    def _read(self, stack: _Stack, start: int, stop: int) -> Tensor:
        """These rows of each matrix, without the global scale. All threads read, since a transform takes long."""
        weight, source = stack.weight, stack.weight.tensor.source
        cuts = list(pairwise([*range(start, stop, _rows_in_a_job(source)), stop]))
        firsts = [expert * source.matrix_rows for expert in stack.experts]
        jobs = [self._threads.submit(read_rows, source, at + first, at + last) for at in firsts for first, last in cuts]
        rows = (
            torch.cat([self._device.upload(job.result()) for job in jobs]).float().view(len(firsts), stop - start, -1)
        )
        if weight.tensor.divisors:
            rows /= rows.new_tensor([float(weight.divisor(expert)) for expert in stack.experts])[:, None, None]
        return rows

    def _within_the_limit(self, stack: _Stack, rows: Tensor, bands: list[yaqa.Band]) -> Tensor:
        """The blocks. A matrix that strays further than gguf-verify allows is redone, with a ridge and no YAQA."""
        tensor = stack.weight.tensor

        def encoder(experts: _Stack, ridge: float) -> Callable[[Tensor, Tensor], gptq.Encoded]:
            return gptq.GptqQuantizer(tensor, self._factorized(experts, ridge), self._threads).encode

        best = yaqa.encode_in_steps(rows, bands, encoder(stack, 0)) if bands else encoder(stack, 0)(rows, rows)
        for at, is_near in enumerate(gptq.are_near_enough(rows, best.values, tensor.type)):
            own = rows[at : at + 1]
            # If none helps, the weights are too small for the type's scales, which gguf-verify allows for.
            for ridge in () if is_near else _RIDGES:
                again = encoder(stack.only(at), ridge)(own, own)
                if all(gptq.are_near_enough(own, again.values, tensor.type)):
                    best.blocks[at] = again.blocks[0]
                    break
        return best.blocks


def _rows_in_a_job(source: Source) -> int:
    return max(JOB_BYTES // F32.bytes_for(source.row_length), 1)
