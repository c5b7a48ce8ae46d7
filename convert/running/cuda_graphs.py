"""Replay a function of many small kernels as a CUDA graph. Launching them one by one would leave the GPU idle."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class CudaGraphs:
    """The graphs of one device. They share their working memory, so only one thread may use them."""

    def __init__(self, place: torch.device) -> None:
        self._place, self._pool = place, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(place)  # type: ignore[no-untyped-call]
        self._captured: dict[Hashable, _Captured] = {}

    def call(self, function: Callable[..., Sequence[Tensor]], setting: Hashable, *tensors: Tensor) -> list[Tensor]:
        """`function(setting, *tensors)`. Its steps may depend on the setting and the shapes, but on no value."""
        key = function, setting, *((each.shape, each.dtype) for each in tensors)
        with torch.cuda.device(self._place):
            if key not in self._captured:
                self._captured[key] = self._capture(function, setting, [each.clone() for each in tensors])
            graph, inputs, outputs = self._captured[key]
            for held, given in zip(inputs, tensors, strict=True):
                held.copy_(given)
            graph.replay()
            return [each.clone() for each in outputs]

    def _capture(self, function: Callable[..., Sequence[Tensor]], setting: Hashable, inputs: list[Tensor]) -> _Captured:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function(setting, *inputs)  # a first run sets up cuBLAS and uploads constants, which no graph may do
        graph = torch.cuda.CUDAGraph()
        # Another thread is uploading the next layer meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return _Captured(graph, inputs, function(setting, *inputs))
