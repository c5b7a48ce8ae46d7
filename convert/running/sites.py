"""Where in transformers' model each GGUF weight gets its input."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.derived import IndexMap
from gguf_tools.tensors.lineage import index_map
from gguf_tools.tensors.names import without_layer
from gguf_tools.tensors.sources import Source

from ..mapping.builder import Mapped, Role
from .latent import EXPANSION, KEYS, VALUES
from .parameters import Parameter

_WITHOUT_COUNTERPART = "attn_output_a.weight"  # each group of its rows has an input of its own
# Latent attention makes these two of kv_b, and their inputs are not kv_b's.
_LATENT_PARTS = {"attn_k_b.weight": KEYS, "attn_v_b.weight": VALUES}


@dataclass(frozen=True, eq=False)
class Site:
    """A GGUF weight, and the parameter of transformers' model that takes the same input."""

    parameter: str
    source: Source
    columns: Indices | slice  # the weight's columns, as places in the parameter's input
    # If not, transformers has no such matmul, and `parameter` is only the name that a hook is given, with a head as
    # the expert. What `before` returns is then unused, and `after` is called only for the sake of gradients.
    is_multiplied: bool = True
    held_as: Parameter | None = None  # the checkpoint's weights that the parameter is made of
    beside: tuple[str, ...] = ()  # the other parameters that a fused weight is made of

    @property
    def parameters(self) -> tuple[str, ...]:
        """All that transformers multiplies by in the weight's place."""
        return self.parameter, *self.beside


def sites_of(
    tensors: Mapping[str, Mapped], parameters: Mapping[str, Parameter], role: Role = Role.MATMUL
) -> dict[str, Site]:
    """The site of each GGUF weight of this role, by its GGUF name.

    Weights with no counterpart in transformers are absent, such as those of MTP layers. So are those with no index
    map, such as a rotated one, whose input is not the parameter's.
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
        found = index_map(mapped.source, owners)
        if found is None:
            continue
        owner = owners[found.sources[0]]  # a family joins only weights that have one input
        if part := _LATENT_PARTS.get(without_layer(name)):
            if owner.endswith(EXPANSION):
                sites[name] = Site(owner + part, mapped.source, slice(None), is_multiplied=False)
        elif _has_same_input(mapped.source, found):
            columns = slice(None) if found.columns is None else found.columns
            beside = tuple(dict.fromkeys(owners[it] for it in found.sources if owners[it] != owner))
            sites[name] = Site(owner, mapped.source, columns, held_as=parameters[owner], beside=beside)
    return sites


def _has_same_input(weight: Source, found: IndexMap) -> bool:
    stored = found.sources[0]
    if found.is_transposed:  # only if transformers too cuts one matrix into experts and turns those, as for DBRX
        return found.columns is None and stored.matrices < weight.matrices
    return stored.matrices <= weight.matrices  # a stack that became one matrix is the kernel of a convolution
