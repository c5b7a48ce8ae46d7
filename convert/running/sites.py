"""Where in transformers' model each GGUF weight gets its input."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import rows_from
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped, Role
from .parameters import Parameter


@dataclass(frozen=True)
class Site:
    parameter: str
    source: Source
    columns: Indices | slice  # the weight's columns, as places in the parameter's input


def sites_of(
    tensors: Mapping[str, Mapped], parameters: Mapping[str, Parameter], role: Role = Role.MATMUL
) -> dict[str, Site]:
    """Weights with no counterpart are absent: MTP layers, and the two that latent attention makes of kv_b."""
    names = list(parameters) if role == Role.MATMUL else list(parameters)[::-1]  # a tied pair has two names
    owners = {piece: name for name in names for piece in parameters[name].pieces}
    sites = {}
    for name, mapped in tensors.items():
        if mapped.role == role and not name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            origin, columns = rows_from(mapped.source, owners)
            if origin is not None:
                sites[name] = Site(owners[origin], mapped.source, slice(None) if columns is None else columns)
    return sites
