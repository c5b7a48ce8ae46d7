from ._row import PIXELS, VIT, Row

_SIDE = 6
_VISION = VIT | {"patch_size": 4, "pos_emb_height": _SIDE, "pos_emb_width": _SIDE}
_CONFIG = {"vision_config": _VISION, "out_hidden_size": 256, "projector_hidden_size": 96}


def _clear_edge_positions(model):
    """Beyond the table's edge libmtmd repeats it, and transformers has zeros."""
    table = model.model.vision_tower.patch_embedder.position_embedding_table.weight.view(_SIDE, _SIDE, -1)
    table[[0, -1]] = table[:, [0, -1]] = 0


ROWS = {
    "muse_glimmer": Row(_CONFIG, {"image_processor": PIXELS}, text={"head_dim": 64}, more_sizes=((8, 24),)),
    "muse_glimmer windows": Row(
        _CONFIG | {"vision_config": _VISION | {"num_hidden_layers": 6, "patch_temporal": 3}},
        {"image_processor": PIXELS},
        text={"head_dim": 64},
        more_sizes=((56, 40),),
        adjust=_clear_edge_positions,
    ),
}
