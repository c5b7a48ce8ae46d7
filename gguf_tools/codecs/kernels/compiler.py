"""Compile a kernel with numba. Only a run that finds no code in the cache imports this."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import unliteral
from numba.extending import lower_builtin, models, overload, register_jitable, register_model, type_callable

from . import lanes, marks, tiles
from .cache import MachineCode

# No fastmath: it would let the bytes that we write depend on the CPU. No runtime: the code is loaded without numba.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {"none": types.none, "bool": types.boolean, "int": types.int64, "float": types.float64}
_OUTSIDE_FUNCTION = re.compile(r"^declare [^@]*@(?!llvm\.)([\w.]+)", re.MULTILINE)


class _LanesType(types.Type):
    def __init__(self, name: str, vector: Any) -> None:
        super().__init__(name)
        self.vector = vector


_LANES = _LanesType("Lanes", lanes.FLOATS)
_FLOATS = types.Array(types.float32, 1, "C")
_RESULTS = {
    "lanes": _LANES,
    "mask": _LanesType("Mask", ir.VectorType(ir.IntType(1), lanes.WIDTH)),
    "bits": types.uint16,
    "float": types.float32,
    "floats": _FLOATS,
    "none": types.none,
}
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


@overload(tiles.weights_of_tile, inline="always", jit_options={"_nrt": True})
def _weights_of_tile_by_type(weights, start):  # type: ignore[no-untyped-def]
    if weights is types.none:
        return lambda weights, start: None
    return lambda weights, start: weights[start % len(weights) :]


def compiled(function: Callable[..., Any], signature: marks.Signature) -> Any:
    """numba's dispatcher of a kernel, compiled for one signature."""
    while lanes.PRIMITIVES:
        _bind(lanes.PRIMITIVES.pop())
    while marks.HELPERS:
        register_jitable(forceinline=True, **_OPTIONS)(marks.HELPERS.pop())
    kinds = [
        types.Array(numba.from_dtype(np.dtype(kind.dtype)), kind.axes, "C")
        if isinstance(kind, marks.ArrayKind)
        else _SCALARS[kind]
        for kind in signature
    ]
    return numba.njit([tuple(kinds)], **_OPTIONS)(function)


def compile_kernel(function: Callable[..., Any], signature: marks.Signature) -> MachineCode:
    """The machine code of a kernel for these types of argument."""
    (result,) = compiled(function, signature).overloads.values()
    returned = unliteral(result.signature.return_type)
    assert returned in (types.boolean, types.none), "a kernel returns a bool or nothing"
    outside = _OUTSIDE_FUNCTION.findall(result.library.get_llvm_str())
    assert not outside, f"{function.__name__} calls {outside}, which only numba's runtime has"
    _, _, (object_file, _) = result.library.serialize_using_object_code()
    return MachineCode(result.fndesc.llvm_func_name, object_file)


def _argument(context: Any, builder: Any, code: str, kind: Any, value: Any) -> Any:
    """Turn an argument into what its letter asks for: an array's address, an index, a class, or lanes."""
    if code == "a":
        data = context.make_array(kind)(context, builder, value).data
        return lanes.Address(data, kind.dtype == types.uint16)
    if code == "c":
        return kind.instance_class
    if code == "i":
        return context.cast(builder, value, kind, types.intp)
    if isinstance(kind, _LanesType):
        return value
    return lanes.broadcast(builder, context.cast(builder, value, kind, types.float32))


def _as_array(context: Any, builder: Any, room: tuple[Any, int]) -> Any:
    """An array of floats in memory that it does not own."""
    data, count = room
    array, size = context.make_array(_FLOATS)(context, builder), cgutils.intp_t(4)
    context.populate_array(array, data=data, shape=[cgutils.intp_t(count)], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


def _bind(primitive: lanes.Primitive) -> None:
    """Make a call of the primitive's function emit its LLVM code."""
    arguments, result = primitive.arguments, _RESULTS[primitive.result]

    def typer(*kinds: Any) -> Any:
        if primitive.is_operator and _LANES not in kinds:
            return None  # an operator on plain numbers stays numba's own
        return result

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(arguments, signature.args, values, strict=True)
        value = primitive.emit(builder, *(_argument(context, builder, *item) for item in given))
        if result is _FLOATS:
            return _as_array(context, builder, value)
        return context.get_dummy_value() if result is types.none else value

    # numba reads the number of arguments from the typer's signature.
    names = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(arguments))]
    typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
    type_callable(primitive.function)(lambda _context: typer)
    for pattern in _operand_types(len(arguments), primitive.is_operator):
        lower_builtin(primitive.function, *pattern)(lower)


def _operand_types(count: int, is_operator: bool) -> list[tuple[Any, ...]]:
    if not is_operator:
        return [(types.Any,) * count]
    if count == 1:
        return [(_LANES,)]
    return [(_LANES, _LANES), (_LANES, types.Number), (types.Number, _LANES)]
