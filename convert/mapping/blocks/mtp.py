"""Multi-token prediction (MTP) layers, which llama.cpp can use for speculative decoding."""

from ..builder import Model, Scope


def follow_weights(model: Model, layers: int, declared: int, found: int) -> None:
    """Configs and weights often disagree, because most tools drop these layers and keep the key."""
    if model.weights and declared != found:
        model.warnings.append(
            f"The config has {declared} MTP layers and the weights have {found}; {found} are written."
        )
    if found:
        model.set({"block_count": layers + found, "nextn_predict_layers": found})


def joining(
    layer: Scope, hidden: int, projection: str = "eh_proj", norms: tuple[str, str] = ("enorm", "hnorm")
) -> None:
    """How the layer takes in the next token's embedding beside the model's last state."""
    layer.linear("nextn.eh_proj", projection, hidden, 2 * hidden)
    layer.norm("nextn.enorm", norms[0], hidden)
    layer.norm("nextn.hnorm", norms[1], hidden)


def layers_after(model: Model, count: int) -> list[Scope]:
    """MTP layers that are numbered on from the model's own."""
    found: list[Scope] = []
    while model.root.has(f"layers.{(index := count + len(found))}.eh_proj."):
        found.append(Scope(model, f"blk.{index}.", f"layers.{index}.", index))
    return found
