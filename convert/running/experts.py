"""Hold one expert at a time. In transformers' model, each stack of experts gives way to an object that reads them."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .hook_mode import HookMode
from .parameters import Parameter
from .residency import ResidentWeights

_STACK = re.compile(r"\.experts\.\w+$")
_FLAT_STACK = re.compile(r"\.experts\.mlp\.(w1|v1|w2)$")  # DBRX has all experts' rows in one matrix


class Turn(NamedTuple):
    """One expert of one module. Every batch asks for turns in rising order."""

    module: int  # numbered in the order of their first use
    expert: int


class Experts:
    """The routed experts of a model, whose matrices are read when the model's code indexes a stack."""

    def __init__(self, model: nn.Module, parameters: Mapping[str, Parameter], weights: ResidentWeights, mode: HookMode):
        self.stacks = _stacks_of(model, parameters)
        # Returns once that turn is loaded. The scheduler puts in a function that waits for the other batches.
        self.wait_for: Callable[[Turn], object] = self.load
        self._weights = weights
        self._mode = mode
        self._modules: list[str] = []
        self._turn: Turn | None = None
        self._matrices: dict[str, torch.Tensor] = {}
        self._upcoming: dict[Turn, Future[dict[str, torch.Tensor]]] = {}
        for name in self.stacks:
            path, _, attribute = name.rpartition(".")
            held: dict[str, Any] = model.get_submodule(path)._parameters
            held[attribute] = _ExpertStack(partial(self._matrix, name))
        for module in model.modules():
            if type(module).__name__ == "Llama4TextMoe":
                module.forward = partial(_llama4_by_expert, module)

    def names_in(self, turn: Turn) -> list[str]:
        """The stacks that have a matrix in this turn."""
        return [name for name in self.stacks if name.rpartition(".")[0] == self._modules[turn.module]]

    def load(self, turn: Turn, reader: ThreadPoolExecutor | None = None) -> None:
        """Read an expert in place of the last one. While none is being skipped, `reader` reads the next meanwhile."""
        follows = self._turn == (turn.module, turn.expert - 1)
        upcoming = self._upcoming.get(turn)
        self.release()
        self._turn, self._matrices = turn, upcoming.result() if upcoming else self._read(turn)
        for name, matrix in self._matrices.items():
            self._mode.track(name, matrix, turn.expert, partial(self._read_one, name, turn.expert))
        following = Turn(turn.module, turn.expert + 1)
        if reader and follows and following.expert < self.stacks[self.names_in(turn)[0]].shape[0]:
            self._upcoming = {following: reader.submit(self._read, following)}

    def release(self) -> None:
        """Free the expert that is loaded."""
        for name in self._matrices:
            self._mode.forget(name)
        self._turn, self._matrices, self._upcoming = None, {}, {}

    def _matrix(self, name: str, expert: int) -> torch.Tensor:
        module = name.rpartition(".")[0]
        if module not in self._modules:
            self._modules.append(module)
        turn = Turn(self._modules.index(module), expert)
        if turn != self._turn:
            self.wait_for(turn)
        return self._matrices[name]

    def _read(self, turn: Turn) -> dict[str, torch.Tensor]:
        return {name: self._read_one(name, turn.expert) for name in self.names_in(turn)}

    def _read_one(self, name: str, expert: int) -> torch.Tensor:
        return self._weights.get((name, expert), partial(self.stacks[name].read_expert, expert))


@dataclass(frozen=True)
class _ExpertStack:
    """Stands in for a stack of experts. It is no tensor, so any use but indexing fails rather than misleads."""

    matrix: Callable[[int], torch.Tensor]

    def __getitem__(self, expert: int | torch.Tensor) -> torch.Tensor:
        return self.matrix(int(expert))

    def view(self, _shape: tuple[int, ...]) -> "_ExpertStack":
        """DBRX cuts its matrix into experts before it picks one."""
        return self


def _stacks_of(model: nn.Module, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    stacks = {}
    for name, parameter in parameters.items():
        if _STACK.search(name) and len(parameter.shape) == 3:
            stacks[name] = parameter
        elif _FLAT_STACK.search(name):
            holder: Any = model.get_submodule(name.rpartition(".")[0])
            rows, columns = parameter.shape
            stacks[name] = replace(parameter, shape=(rows // holder.ffn_hidden_size, holder.ffn_hidden_size, columns))
    return stacks


def _llama4_by_expert(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers copies every token for every expert, and multiplies whole stacks. This gives each only its own."""
    hidden = hidden.flatten(0, -2)
    scores, logits = block.router(hidden)
    experts, routed = block.experts, torch.zeros_like(hidden)
    for expert in scores.any(dim=0).nonzero().flatten().tolist():
        tokens = scores[:, expert].nonzero().flatten()
        inputs = hidden[tokens] * scores[tokens, expert, None]
        gate, up = (inputs @ experts.gate_up_proj[expert]).chunk(2, dim=-1)
        routed.index_add_(0, tokens, (up * experts.act_fn(gate)) @ experts.down_proj[expert])
    return block.shared_expert(hidden) + routed, logits
