"""For the tests of models in memory. Usage: python -m tests.support.in_memory FOLDER OUT.gguf ADAPTER.gguf.

That converts the folder's model and an adapter on it from the stand-in device, and prints what that made it do.
"""

import hashlib
import sys
from pathlib import Path

from hf2gguf import convert, convert_adapter
from tests.support import ggufs, tiny
from tests.support.adapters import adapted


def contents(path):
    """A file's keys, and the type and the digest of each tensor."""
    path = Path(path)
    types = ggufs.types(path)
    return ggufs.keys(path) | {name: (types[name], hashlib.sha256(ggufs.blocks(path, name)).digest()) for name in types}


if __name__ == "__main__":
    from tests.support.stand_in_device import PLACE, Backend

    model = adapted(tiny.load(sys.argv[1]), target_modules=["q_proj"]).to(PLACE)
    Backend.counts.clear()
    convert(model, sys.argv[2], tokenizer=tiny.tokenizer())
    convert_adapter(model, sys.argv[3])
    assert {parameter.device for parameter in model.parameters()} == {PLACE}
    print(Backend.counts["bytes down"], Backend.counts["up"], Backend.counts["clone"])
