"""Where in transformers' model each GGUF weight gets its input."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import rows_from
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped, Role
from .parameters import Parameter

# Latent attention makes these two of kv_b, and their inputs are not kv_b's. Each group of the rows of
# attn_output_a has an input of its own.
_WITHOUT_COUNTERPART = ("attn_k_b.weight", "attn_v_b.weight", "attn_output_a.weight")


@dataclass(frozen=True)
class Site:
    """A GGUF weight, and the parameter of transformers' model that takes the same input."""

    parameter: str
    source: Source
    columns: Indices | slice  # the weight's columns, as places in the parameter's input


def sites_of(
    tensors: Mapping[str, Mapped], parameters: Mapping[str, Parameter], role: Role = Role.MATMUL
) -> dict[str, Site]:
    """The site of each GGUF weight of this role, by its GGUF name.

    Weights with no counterpart in transformers are absent: MTP layers, and latent attention's attn_k_b and attn_v_b.
    """
    names = list(parameters)
    if role != Role.MATMUL:
        names.reverse()  # the last name wins: tied weights belong to the head for matmuls, else to the embedding
    owners = {piece: name for name in names for piece in parameters[name].pieces}
    owners |= {whole: name for name in names if (whole := parameters[name].cut_from)}  # all parts have one input
    sites = {}
    for name, mapped in tensors.items():
        if mapped.role != role or name.endswith(_WITHOUT_COUNTERPART):
            continue
        origin, columns = rows_from(mapped.source, owners)
        if origin is not None:
            sites[name] = Site(owners[origin], mapped.source, slice(None) if columns is None else columns)
    return sites
