"""torchao saves each part of a quantized parameter as a tensor, and describes the parameter in the file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .raw import RawTensor


@dataclass(frozen=True, kw_only=True)
class TorchaoCodes(RawTensor):
    """The codes of a parameter, with the description that says how to read them."""

    attributes: str  # JSON


def from_torchao(tensors: list[RawTensor], metadata: object) -> list[RawTensor]:
    """Call `_weight_qdata` `weight`, and `_weight_scale` `weight_scale`. Other tools' tensors come back as they are."""
    if not isinstance(metadata, Mapping) or "tensor_names" not in metadata:
        return tensors
    return [tensor if tensor.name in metadata else _renamed(tensor, metadata) for tensor in tensors]


def _renamed(tensor: RawTensor, metadata: Mapping[str, object]) -> RawTensor:
    module, _, part = tensor.name.rpartition(".")
    if not module or not part.startswith("_"):
        return tensor
    name = f"{module}.{part[1:]}"
    if not name.endswith("_qdata"):
        return replace(tensor, name=name)
    name = name.removesuffix("_qdata")
    attributes = str(metadata.get(name, "{}"))
    return TorchaoCodes(name, tensor.dtype, tensor.shape, tensor.storage, tensor.offset, attributes=attributes)
