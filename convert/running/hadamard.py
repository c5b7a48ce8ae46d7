"""Run Hadamard-folded weights as they are stored, by rotating their inputs.

The rotation goes by the checkpoint's own weights, so it is an independent reference for a file's keys. Hooks see the
rotated inputs, which are the ones that a folded weight's rounding error meets.
"""

import contextlib
from collections.abc import Mapping
from functools import cache, partial

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gguf_tools.common.errors import Error
from gguf_tools.tensors.input_transform import hadamard_matrix

from ..mapping.hadamard import Folded
from .hook_mode import HookMode
from .hooks import ForwardHook
from .parameters import Parameter


def rotated_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    """Multiply each block of `size` columns by the orthonormal Hadamard matrix. Twice gives the values back."""
    if size == 1:
        return values
    blocks: torch.Tensor = torch.unflatten(values, -1, (values.shape[-1] // size, size))
    return (blocks @ _hadamard_on(values.device, size)).flatten(-2)


@cache
def _hadamard_on(place: torch.device, size: int) -> torch.Tensor:
    return torch.tensor(hadamard_matrix(size), device=place)


def hook_mode_for(folded: Folded | None, parameters: Mapping[str, Parameter], place: torch.device) -> HookMode:
    """What hands a model's matmuls to hooks. Raises `Error` if only some of a parameter is folded."""
    return _RotatingMode(_Rotations(folded, parameters, place)) if folded else HookMode()


def folded_parameters(folded: Folded | None, parameters: Mapping[str, Parameter]) -> set[str]:
    """The parameters whose inputs are rotated. Raises `Error` if only some of one is folded."""
    names = set()
    for name, parameter in parameters.items() if folded else ():
        pieces = (parameter.cut_from,) if parameter.cut_from else parameter.pieces
        are_folded = [folded is not None and piece in folded.sources for piece in pieces]
        if any(are_folded) and not all(are_folded):
            raise Error(
                f"transformers multiplies by {name} at once, and only some of it is Hadamard-folded, so it cannot run "
                "the model. Run its GGUF file in llama.cpp instead, as llama-imatrix does."
            )
        if any(are_folded):
            names.add(name)
    return names


class _Rotations:
    """D and H on the device."""

    def __init__(self, folded: Folded, parameters: Mapping[str, Parameter], place: torch.device) -> None:
        self.parameters = folded_parameters(folded, parameters)
        self._mixed = partial(rotated_blocks, size=folded.rotation.block_size)
        self._signs = {
            width: torch.tensor(signs, dtype=torch.float32, device=place)
            for width, signs in folded.rotation.signs.items()
        }
        self._rotated = WeakIdKeyDictionary()

    def rotated(self, inputs: torch.Tensor) -> torch.Tensor:
        """H·D·x. Matmuls that share an input get one tensor, since hooks know by that what they can share."""
        if torch.is_grad_enabled():  # the result would keep its own key alive
            return self._mixed(self._flipped(inputs))
        if inputs not in self._rotated:
            self._rotated[inputs] = self._mixed(self._flipped(inputs))
        rotated: torch.Tensor = self._rotated[inputs]
        return rotated

    def turned_back(self, rows: torch.Tensor) -> torch.Tensor:
        """D·H·z, for the rows of a rotated embedding."""
        return self._flipped(self._mixed(rows))

    def _flipped(self, values: torch.Tensor) -> torch.Tensor:
        return values * self._signs[values.shape[-1]] if self._signs else values


class _RotatingHook(ForwardHook):
    """Stands between the model and another hook."""

    def __init__(self, rotations: _Rotations, inner: ForwardHook) -> None:
        self._rotations, self._inner = rotations, inner

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        is_folded = name in self._rotations.parameters
        return self._inner.before(name, expert, self._rotations.rotated(inputs) if is_folded else inputs)

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> torch.Tensor:
        return self._inner.after(name, expert, outputs)

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        if name in self._rotations.parameters:
            rows.detach().copy_(self._rotations.turned_back(rows.detach()))
        self._inner.looked_up(name, rows)


class _RotatingMode(HookMode):
    """It sees every matmul even when there is no hook."""

    def __init__(self, rotations: _Rotations) -> None:
        super().__init__()
        self._rotations = rotations

    def applying(self, hook: ForwardHook | None) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return super().applying(_RotatingHook(self._rotations, hook or ForwardHook()))
