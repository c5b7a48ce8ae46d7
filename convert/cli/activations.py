"""Show what `gguf-verify --activations` found."""

from typing import TYPE_CHECKING

from gguf_tools.cli.tables import show_table, wrapped
from gguf_tools.cli.terminal import say
from gguf_tools.tensors.names import layer_of, without_layer

if TYPE_CHECKING:
    from ..reports import ActivationHarm, ActivationStudy

_ROLES_IN_A_TABLE = 7


def show_activations(study: "ActivationStudy") -> None:
    """Print the divergences, and with suggested tags a map of all FP4 weights."""
    say("\n  Simulated with the file's weights. Only Blackwell GPUs run W4A4:")
    rows = [
        (label, f"{share:.0%}", f"{kld:.3g}", f"{kld - study.w4a8_kld:+.2g}") for label, share, kld in study.taggings()
    ]
    show_table(("tags", "work as W4A4", "KL divergence from the source", "over W4A8"), rows)
    if study.tensors:
        legend = "Each FP4 weight's percentage of the estimated harm of W4A4. * is W4A4 as tagged, + as suggested:"
        say(wrapped(legend, "  ", hanging=""))
        _show_map(study.tensors)
        say(f"  Apply the suggested tags with --prec-a4 @{study.tags_file}")


def _show_map(tensors: list["ActivationHarm"]) -> None:
    """Layers by roles. The head is in no layer."""
    total = sum(it.kld for it in tensors) or 1
    by_role: dict[str, dict[int, str]] = {}
    heads = []
    for it in tensors:
        cell = f"{100 * it.kld / total:4.1f}{'*' if it.tagged_a4 else ' '}{'+' if it.prec_a4 else ' '}"
        if (layer := layer_of(it.name)) is None:
            heads.append(f"  The head, {it.name}: {cell.strip()}")
        else:
            by_role.setdefault(without_layer(it.name).removesuffix(".weight"), {})[layer] = cell
    roles = sorted(by_role)
    for start in range(0, len(roles), _ROLES_IN_A_TABLE):
        shown = roles[start : start + _ROLES_IN_A_TABLE]
        layers = sorted({layer for role in shown for layer in by_role[role]})
        # An empty last column, since that one would be wrapped as text.
        rows = [(layer, *(by_role[role].get(layer, "   -") for role in shown), "") for layer in layers]
        show_table(("layer", *shown, ""), rows)
    for line in heads:
        say(line)
