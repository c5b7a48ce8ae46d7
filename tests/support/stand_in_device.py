"""A torch device that computes on the CPU, counts its transfers, and lacks float64, pinned memory and Cholesky.

Like a real one, it refuses an operation that mixes its tensors with the CPU's. Importing this changes torch for good,
so only a process of its own may.
"""

import math
from collections import Counter
from functools import partial
from typing import ClassVar

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_TAKE_INDICES_FROM_THE_CPU = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_CHOLESKY = (aten.linalg_cholesky_ex, aten.cholesky)


class Backend(_DummyBackendModule):
    free_bytes = 8 << 30
    has_cholesky = False
    counts: ClassVar[Counter] = Counter()  # transfers and their bytes, and calls of each operation

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, _place):
        return self.free_bytes, self.free_bytes


_setup_privateuseone_for_python_backend("standin", Backend())
PLACE = torch.device("standin", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("The stand-in has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=PLACE, **layout)
        made.held = held
        return made

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, _types, arguments=(), options=None):
        return _run(operation, *arguments, **options or {})


def _count(direction, tensor):
    Backend.counts[direction] += 1
    Backend.counts[f"bytes {direction}"] += tensor.element_size() * math.prod(tensor.shape)


def _run(operation, *arguments, **options):
    kind, leaves = operation.overloadpacket, tree_leaves((arguments, options))
    Backend.counts[kind.__name__] += 1
    if kind in _CHOLESKY and not Backend.has_cholesky:
        raise NotImplementedError("The stand-in has no Cholesky factorization")
    if kind in (aten._copy_from, aten.copy_):
        source, target = arguments[:2] if kind is aten._copy_from else arguments[1::-1]
        if source.device != target.device:
            _count("up" if target.device == PLACE else "down", source)
        getattr(target, "held", target).copy_(getattr(source, "held", source))
        return target
    leaves_it = options.get("device") is not None and options["device"].type != PLACE.type
    if (leaves_it and kind is aten._to_copy) or kind is aten._local_scalar_dense:
        _count("down", arguments[0])
    elif any(map(_is_on_the_cpu, arguments[:1] if kind in _TAKE_INDICES_FROM_THE_CPU else leaves)):
        raise RuntimeError(f"{operation} has tensors on two devices")
    held = tree_map(
        lambda it: torch.device("cpu") if _is_here(it) else getattr(it, "held", it),
        (arguments, options),
    )
    result = operation(*held[0], **held[1])
    if leaves_it:
        return result
    return return_and_correct_aliasing(operation, arguments, options, tree_map_only(torch.Tensor, OnDevice, result))


def _is_on_the_cpu(value):
    """A single number may be."""
    return isinstance(value, torch.Tensor) and value.ndim and not isinstance(value, OnDevice)


def _is_here(value):
    return isinstance(value, torch.device) and value.type == PLACE.type


# The operations that no tensor of ours leads here.
_LIBRARY = torch.library.Library("aten", "IMPL")
for _each in (aten.empty, aten.empty_strided, aten._copy_from, aten.arange, aten.eye, aten.linspace):
    for _overload in (getattr(_each, name) for name in _each.overloads() if "out" not in name):
        _LIBRARY.impl(_overload, partial(_run, _overload), "PrivateUse1")
