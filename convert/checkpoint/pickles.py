"""Read PyTorch's own files through its weights-only loader, which runs no code from them."""

import pickle
import warnings
import zipfile
from typing import TYPE_CHECKING, Any

from gguf_tools.common.errors import Error
from gguf_tools.storage.inputs import InMemory, InputFile

from .raw import RawTensor

if TYPE_CHECKING:
    import torch

TORCH_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def read_pickle(file: InputFile) -> list[RawTensor]:
    """The tensors of a file that `torch.save` wrote. Their data stays on disk where the layout allows.

    Raises `Error` if the file is damaged or needs code to run, or if PyTorch is not installed.
    """
    if _is_plain_archive(file):
        tensors = [_in_place(file, name, tensor) for name, tensor in _load(file, headers_only=True).items()]
        if all(tensors):
            return [tensor for tensor in tensors if tensor]
    # The layout from before PyTorch 1.6, and strided views, have no byte range to stream.
    return [_in_memory(file, name, tensor) for name, tensor in _load(file, headers_only=False).items()]


def _is_plain_archive(file: InputFile) -> bool:
    """Whether it is a ZIP archive with nothing compressed, as PyTorch writes since 1.6."""
    if file.size < 2 or file.read(0, 2).tobytes() != b"PK":
        return False
    try:
        with zipfile.ZipFile(file.path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise Error(
            f"{file.path} is truncated or damaged: its {file.size} bytes do not end in a ZIP directory. "
            "Download or copy it again."
        ) from error


def _load(file: InputFile, *, headers_only: bool) -> dict[str, "torch.Tensor"]:
    try:
        import torch
    except ImportError as error:
        raise Error(
            f"Reading {file.path} needs PyTorch. Install this package's `torch` extra, or run `pip install torch`."
        ) from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state: Any = torch.load(file.path, map_location="meta" if headers_only else "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "torchao." in str(error):
            raise _of_torchao(file) from error
        raise Error(
            f"{file.path} is damaged, or is a pickle that needs code to run, which is never done. "
            "If you trust it, load it yourself and save it as safetensors."
        ) from error
    except Exception as error:
        lines = str(error).splitlines()
        cause = lines[0][:200] if lines else type(error).__name__
        raise Error(f"{file.path} is truncated or damaged: {cause}. Download or copy it again.") from error
    for wrapper in ("state_dict", "model", "module"):  # as trainers nest it
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict):
        raise Error(f"{file.path} does not hold named tensors. Save the model with save_pretrained().")
    if any(type(tensor).__module__.startswith("torchao.") for tensor in state.values()):  # if it is imported, they load
        raise _of_torchao(file)
    return {str(name): tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}


def _of_torchao(file: InputFile) -> Error:
    return Error(
        f"{file.path} holds torchao's pickled tensors, which need its code to run. Load the model in transformers 5 "
        "and save it again, which writes safetensors."
    )


def _dtype(file: InputFile, name: str, tensor: "torch.Tensor") -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in TORCH_TYPES or tensor.is_sparse:
        raise Error(f"{file.path}: {name} has the unsupported dtype or layout {dtype}. Export it as dense BF16.")
    return TORCH_TYPES[dtype]


def _in_place(file: InputFile, name: str, tensor: "torch.Tensor") -> RawTensor | None:
    """The tensor as a range of the file; None if its bytes are not one run."""
    dtype = _dtype(file, name, tensor)
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or not tensor.is_contiguous():
        return None
    raw = RawTensor(name, dtype, tuple(tensor.shape), file, start + tensor.storage_offset() * tensor.element_size())
    file.require_size(raw.offset + raw.size)
    return raw


def _in_memory(file: InputFile, name: str, tensor: "torch.Tensor") -> RawTensor:
    import torch

    dtype = _dtype(file, name, tensor)
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return RawTensor(name, dtype, tuple(tensor.shape), InMemory(data), 0)
