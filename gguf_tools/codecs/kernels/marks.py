"""What the compiler must be told: the functions that kernels call, and the types of a kernel's arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class ArrayKind(NamedTuple):
    """The type of an array argument."""

    dtype: str
    axes: int


Signature: TypeAlias = tuple[ArrayKind | str, ...]  # the strings are "none", "bool", "int" and "float"


class Variant(NamedTuple):
    """A kernel's function for some types of argument."""

    function: Callable[..., Any]
    find: Callable[[], Any]  # gives the kernel in another process
    signature: Signature


HELPERS: list[Callable[..., Any]] = []  # those that the compiler has not been told of yet


def helper(function: F) -> F:
    """Mark a function that only kernels call. It is compiled into each of them."""
    HELPERS.append(function)
    return function
