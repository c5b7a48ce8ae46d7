"""Metadata values. They stay encoded, so a copy is exact whatever the bytes are, and a vocabulary costs little."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias


class Kind(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


STRUCT_CODES: dict[Kind, str] = dict(
    zip((kind for kind in Kind if kind not in (Kind.STRING, Kind.ARRAY)), "BbHhIif?Qqd", strict=True)
)
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Value:
    kind: Kind
    payload: bytes

    def decode(self) -> Any:
        return _decode(self.kind, 1, self.payload, 0)[0][0]

    @property
    def length(self) -> int | None:
        """The number of items, if it is an array."""
        return _LENGTH.unpack_from(self.payload, 4)[0] if self.kind == Kind.ARRAY else None

    def is_array_of(self, kind: Kind) -> bool:
        return self.kind == Kind.ARRAY and struct.unpack_from("<I", self.payload)[0] == kind


Metadata: TypeAlias = dict[str, Value]


def _decode(kind: Kind, count: int, payload: bytes, at: int) -> tuple[list[Any], int]:
    if kind in STRUCT_CODES:
        layout = struct.Struct(f"<{count}{STRUCT_CODES[kind]}")
        return list(layout.unpack_from(payload, at)), at + layout.size
    items: list[Any] = []
    is_text, length_at = kind == Kind.STRING, _LENGTH.unpack_from
    for _ in range(count):
        if is_text:
            start = at + 8
            at = start + length_at(payload, at)[0]
            items.append(payload[start:at].decode("utf-8", "surrogateescape"))
        else:
            item_kind, length = struct.unpack_from("<IQ", payload, at)
            inner, at = _decode(Kind(item_kind), length, payload, at + 12)
            items.append(inner)
    return items, at


def encode_text(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(raw)) + raw


def _encode(kind: Kind, items: Sequence[Any]) -> bytes:
    if kind == Kind.STRING:
        return b"".join(map(encode_text, items))
    return struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)


def scalar(kind: Kind, item: Any) -> Value:
    return Value(kind, _encode(kind, [item]))


def array(kind: Kind, items: Sequence[Any]) -> Value:
    return Value(Kind.ARRAY, struct.pack("<IQ", kind, len(items)) + _encode(kind, items))


def natural(item: bool | int | float | str) -> Value:
    """Encode a Python value in the type that llama.cpp expects of most keys."""
    return scalar({bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}[type(item)], item)
