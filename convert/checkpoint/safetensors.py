"""Read the header of a safetensors file. The `safetensors` package gives no offsets, and no bf16 without torch."""

from itertools import pairwise
from typing import Any

from gguf_tools.common import limits
from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import parse_json
from gguf_tools.storage.inputs import InputFile

from .raw import NUMPY_TYPES, RawTensor


def read_safetensors(file: InputFile) -> list[RawTensor]:
    file.require_size(10)
    start = file.read(0, 9).tobytes()
    length = int.from_bytes(start[:8], "little")
    if start[8:] not in b"{ \t\r\n":
        raise _damaged(file, f"it does not begin as a safetensors file does, but with {start!r}")
    if length > limits.MAX_HEADER_BYTES:
        raise _damaged(file, f"the header length is {length}, over the limit of {limits.MAX_HEADER_BYTES}")
    file.require_size(8 + length)
    header = parse_json(file.read(8, length).tobytes(), f"The header of {file.path}")
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    header.pop("__metadata__", None)
    if len(header) > limits.MAX_TENSORS:
        raise _damaged(file, f"the tensor count is {len(header)}, over the limit of {limits.MAX_TENSORS}")
    tensors = [_tensor(file, name, entry, 8 + length) for name, entry in header.items()]

    # The format allows no holes, so a wrong offset or header length always shows here.
    end = 8 + length
    for first, second in pairwise([None, *sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))]):
        assert second
        if second.offset != end:
            raise _damaged(file, f"the data of {second.name} does not follow {first.name if first else 'the header'}")
        end += second.size
    file.require_size(end)
    if file.size > end:
        raise _damaged(file, f"it should hold {end} bytes, but holds {file.size}")
    return tensors


def _tensor(file: InputFile, name: str, entry: Any, data_start: int) -> RawTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(last)]}:
            pass
        case _:
            raise _damaged(file, f"the entry of {name[:200]} lacks a dtype, a shape or two offsets")
    if len(name) > limits.MAX_NAME_BYTES:
        raise _damaged(file, f"the length of a tensor name is {len(name)}, over the limit of {limits.MAX_NAME_BYTES}")
    if len(shape) > limits.MAX_RANK:
        raise _damaged(file, f"{name} has {len(shape)} dimensions, over the limit of {limits.MAX_RANK}")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise _damaged(file, f"the shape of {name} is not a list of sizes")
    if dtype == "F4" and shape:  # two E2M1 codes to a byte, as other producers store them in U8
        dtype, shape = "U8", [*shape[:-1], shape[-1] // 2]
    if dtype not in NUMPY_TYPES:
        raise Error(f"{file.path}: {name} has the unsupported dtype {dtype[:40]}. Export it as BF16.")
    tensor = RawTensor(name, dtype, tuple(shape), file, data_start + first)
    if tensor.size != last - first:
        raise _damaged(file, f"{name} is {tensor.description}, which takes {tensor.size} bytes, but has {last - first}")
    return tensor


def _damaged(file: InputFile, cause: str) -> Error:
    return Error(f"{file.path} is damaged: {cause}. Download or export it again.")
