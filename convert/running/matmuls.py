"""Calibration's large matmuls, with about 11 bits in each operand and float32 sums: TF32, or 16-bit integers.

What judges a file never comes this way.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name

from . import int16_matmul
from .int16_matmul import PANEL

# torch's MKL uses AVX-512 only on Intel's CPUs. There, and on Arm, float32 is as fast.
_VECTORS = torch.backends.cpu.get_cpu_capability()
_GAINS_FROM_INT16 = _VECTORS == "AVX2" or (_VECTORS == "AVX512" and get_host_cpu_name().startswith("znver"))
_SHORTEST_SIDE = 256  # below it, packing the operands costs what the integers save


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """left @ right, of two matrices or two stacks of them. It has no gradient."""
    if left.ndim == 3 and len(left) == 1:
        return product(left[0], right[0])[None]
    if left.ndim != 2 or not _takes_int16(left, right.shape[1]):
        with _tf32(left.device):
            return left @ right
    rows, columns = len(left), right.shape[1]
    out = torch.empty(rows + -rows % PANEL, columns + -columns % PANEL)
    int16_matmul.multiply(int16_matmul.packed(left), int16_matmul.packed(right.T), out)
    return out[:rows, :columns].contiguous()


def add_gram(rows: torch.Tensor, panels: dict[int, torch.Tensor]) -> None:
    """Add rows.T @ rows to the strips of its lower triangle. Each is given by its first column, and its first row."""
    if _takes_int16(rows.T, rows.shape[1]) and not rows.shape[1] % PANEL:
        columns = int16_matmul.packed(rows.T)
        for start, panel in panels.items():
            int16_matmul.multiply(columns, columns, panel, first=start, adds=True)
        return
    with _tf32(rows.device):
        for start, panel in panels.items():
            panel.addmm_(rows[:, start:].T, rows[:, start : start + panel.shape[1]])


def times_weight(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """inputs @ weight, with a gradient for the inputs, which may have any axes before their last."""
    outputs: torch.Tensor = _TimesWeight.apply(inputs.reshape(-1, inputs.shape[-1]), weight)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], weight.shape[1])


class _TimesWeight(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor) -> Any:
        context.save_for_backward(weight)
        return product(inputs, weight).detach()  # as a view, the model's code could not change it in place

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return product(gradient, context.saved_tensors[0].T), None


def _takes_int16(left: torch.Tensor, columns: int) -> bool:
    is_large = min(*left.shape, columns) >= _SHORTEST_SIDE
    return _GAINS_FROM_INT16 and is_large and left.device.type == "cpu" and left.dtype == torch.float32


@contextlib.contextmanager
def _tf32(place: torch.device) -> Iterator[None]:
    """The setting belongs to the whole process, so it is put back."""
    with contextlib.ExitStack() as undo:
        if place.type != "cpu":
            with contextlib.suppress(RuntimeError):  # the program has chosen for each back end, and that stands
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("high")
        yield
