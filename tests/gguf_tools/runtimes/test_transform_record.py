"""The record of a transform, which is read from files that anybody may have made."""

import zlib

import numpy as np
import pytest

from gguf_tools import Error
from gguf_tools.container.values import Kind, array, natural
from gguf_tools.runtimes.transform_record import KEY_PREFIX, Scaling, TransformRecord, read_record, replay
from gguf_tools.tensors.sources import constant

pytestmark = pytest.mark.quick

EXPONENTS = np.array([[1, 0, -2], [0, 3, 0]], np.int8)
RECORD = TransformRecord({"up": Scaling(rows=-EXPONENTS), "down": Scaling(columns=EXPONENTS)})


def test_it_stores_a_feed_once_and_replays_it_for_each_expert():
    keys = RECORD.keys()
    assert keys[KEY_PREFIX + "shapes"].decode() == [2, 3]
    record = read_record(keys)
    assert record.digest == RECORD.digest != TransformRecord({"down": Scaling(EXPONENTS)}).digest
    up, down = np.ones((2, 3, 4)), np.ones((2, 4, 3))
    found = replay(record, {"up": constant("up", up), "down": constant("down", down)})
    assert np.array_equal(found["up"].floats(2, 5)[:, 0], [4, 1, 1 / 8])
    assert np.array_equal(found["down"].floats(3, 5), [[2, 1, 1 / 4], [1, 8, 1]])
    with pytest.raises(Error, match="does not fit up"):
        replay(record, {"up": constant("up", down)})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", natural(2), "Upgrade"),
        ("steps", array(Kind.STRING, ["scale", "hadamard"]), "steps"),
        ("tensors", array(Kind.STRING, ["up", "up"]), "three numbers"),
        ("entries", array(Kind.INT32, [0, 2, 0, 1, 0, 0]), "lacks"),
        ("shapes", array(Kind.INT32, [1 << 20, 1 << 20]), "at most"),
        ("table", natural("text"), "UINT8"),
        ("table", array(Kind.UINT8, b"not zlib"), "decompressed"),
        ("table", array(Kind.UINT8, zlib.compress(bytes(1 << 20))), "as many values"),
        ("table", array(Kind.UINT8, zlib.compress(b"\x80" * 6)), "beyond"),
    ],
)
def test_a_damaged_record_is_refused(key, value, message):
    with pytest.raises(Error, match=message):
        read_record(RECORD.keys() | {KEY_PREFIX + key: value})
