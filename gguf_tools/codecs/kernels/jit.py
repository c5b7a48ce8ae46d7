"""Turn a function into a kernel, which runs as machine code.

numba compiles a kernel once for each set of argument types. Later runs load the machine code from `cache`, and never
import numba, which would cost half a second and 100 MB before the first job.
"""

import ctypes
import functools
import pkgutil
import threading
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from . import cache
from .marks import ArrayKind, F, Signature, Variant

_LOADING = threading.RLock()
_SCALARS = {"none": ctypes.c_void_p, "bool": ctypes.c_uint8, "int": ctypes.c_int64, "float": ctypes.c_double}


class _Kernel:
    def __init__(self, function: Callable[..., Any], find: Callable[[], Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._find = function, find
        self.entries: dict[Signature, Any] = {}

    def __call__(self, *arguments: Any) -> bool:
        signature = tuple(map(_kind_of, arguments))
        if signature not in self.entries:
            _load([(self, signature)], processes=1)
        result, error = ctypes.c_uint64(), ctypes.c_void_p()
        if self.entries[signature](ctypes.byref(result), ctypes.byref(error), *_flattened(arguments)) > 0:
            raise ValueError(f"the kernel {self._function.__module__}.{self._function.__name__} refused its arguments")
        return bool(result.value & 1)

    def variant(self, signature: Signature) -> Variant:
        return Variant(self._function, self._find, signature)

    def enter(self, signature: Signature, code: cache.MachineCode) -> None:
        """In numba's calling convention, a function returns a status, and its result through a pointer."""
        words: list[Any] = [ctypes.c_void_p, ctypes.c_void_p]
        for kind in signature:
            words += [ctypes.c_ssize_t] * (5 + 2 * kind.axes) if isinstance(kind, ArrayKind) else [_SCALARS[kind]]
        self.entries[signature] = ctypes.CFUNCTYPE(ctypes.c_int32, *words)(code.address())


def kernel(function: F, remake: Callable[[], F] | None = None) -> F:
    """Compile on first call, and run without the GIL. There are no bounds checks: callers validate sizes.

    It takes numbers, None and C-contiguous arrays, and returns a bool or nothing. It cannot allocate, so results go
    into an array that it is given, and `lanes.scratch` gives it room to work in. A kernel that cannot be imported
    by its name needs `remake`, which pickles, and gives it in another process.
    """
    find = remake or functools.partial(pkgutil.resolve_name, f"{function.__module__}:{function.__name__}")
    return cast(F, _Kernel(function, find))


def load_ahead(calls: Iterable[tuple[Any, tuple[Any, ...]]], processes: int) -> None:
    """Make kernels ready for arguments like these. Several `processes` compile those that the cache lacks."""
    _load([(each, tuple(map(_kind_of, arguments))) for each, arguments in calls], processes)


def _load(wanted: list[tuple[_Kernel, Signature]], processes: int) -> None:
    with _LOADING:
        variants = {(each, kinds): each.variant(kinds) for each, kinds in wanted if kinds not in each.entries}
        codes = {variant: cache.load(_name_of(variant)) for variant in variants.values()}
        if missing := [variant for variant, code in codes.items() if code is None]:
            from .isolation import machine_codes_of

            for variant, code in machine_codes_of(missing, processes).items():
                cache.save(_name_of(variant), code)
                codes[variant] = code
        for (each, signature), variant in variants.items():
            each.enter(signature, cast(cache.MachineCode, codes[variant]))


def _name_of(variant: Variant) -> str:
    function = variant.function
    source = Path(function.__code__.co_filename).read_bytes()
    return f"{function.__module__}.{function.__qualname__}{variant.signature}{zlib.crc32(source)}"


def dense(array: NDArray[Any]) -> NDArray[Any]:
    """The array as a kernel can take it. It is copied only if it is not contiguous or not aligned."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _kind_of(argument: Any) -> ArrayKind | str:
    if isinstance(argument, np.ndarray):
        if not (argument.flags.c_contiguous and argument.flags.aligned):
            raise ValueError("a kernel takes only contiguous, aligned arrays")
        return ArrayKind(argument.dtype.str, argument.ndim)
    if argument is None:
        return "none"
    if isinstance(argument, bool | np.bool_):
        return "bool"
    return "int" if isinstance(argument, int | np.integer) else "float"


def _flattened(arguments: tuple[Any, ...]) -> list[Any]:
    """numba passes an array as its owner and its parent (both none), size, item size, address, shape, strides."""
    words = []
    for each in arguments:
        if isinstance(each, np.ndarray):
            words += [0, 0, each.size, each.itemsize, each.ctypes.data, *each.shape, *each.strides]
        else:
            words.append(each.item() if isinstance(each, np.generic) else each)
    return words
