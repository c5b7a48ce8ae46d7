"""Muse Glimmer: a tower in which three layers of four attend within windows, a pixel shuffle, and three layers."""

from functools import partial
from typing import Any

import numpy as np
from pydantic import Field

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.storage.documents import Document
from gguf_tools.tensors.operations import combine, reshape, take

from ..checkpoint.fields import Layers, Positive, Size
from ..mapping.blocks.attention import paired_order
from ..mapping.builder import Role, Scope
from ..mapping.towers.builder import Projector
from ..mapping.towers.kind import projector
from ..mapping.towers.patch_grid import (
    RotaryVit,
    cut_into_patches,
    grid_inputs,
    normalized,
    require_usual_rope,
    warn_of_token_limit,
)
from ..mapping.towers.probes import Inputs, Picture
from ..mapping.towers.processor import Normalization
from ..mapping.towers.vit import vit_keys

_MERGE = 2
_EPSILON = 1e-5  # of the layers' norms, whatever the config says of the first and the last
_FULL_ATTENTION_PERIOD = 4
_MOST_TOKENS = 4096


class _Vision(RotaryVit):
    hidden_size: Size = 1536
    intermediate_size: Size = 8960
    num_hidden_layers: Layers = 50
    num_attention_heads: Size = 16
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = _EPSILON
    pos_emb_height: Size = 32
    pos_emb_width: Size = 32
    patch_temporal: Layers = 2
    merge_size: Size = _MERGE
    layer_types: list[str] | None = None


class _Config(Document):
    vision_config: _Vision = Field(default_factory=_Vision)
    projector_hidden_size: Size = 4096
    projector_hidden_act: str = "gelu"


class _Processor(Normalization):
    max_image_tokens: Size | None = None


@projector(_Config, "muse_glimmer")
def _build(model: Projector, config: _Config) -> None:
    vit, processor = config.vision_config, model.image_processor(_Processor)
    width, patch, side = vit.hidden_size, vit.patch_size, vit.pos_emb_height
    require_usual_rope(model, vit)
    model.require(vit.hidden_act == config.projector_hidden_act == "gelu", "an activation other than GELU")
    model.require(vit.pos_emb_width == side, "a table of positions that is not square")
    model.require(vit.merge_size == _MERGE, f"merging patches by {vit.merge_size}")
    model.require(vit.layer_norm_eps == _EPSILON, "norms with different epsilons in the tower")
    model.require(vit.layer_types in (None, _layer_types(vit.num_hidden_layers)), "another pattern of windows")
    warn_of_token_limit(model, processor.max_image_tokens, _MOST_TOKENS)
    model.warnings.append(
        f"In a picture of more than {side * patch} pixels on a side, llama.cpp gives the outermost patches the "
        "positions at the table's edge, which transformers blends with zeros, so their embeddings differ."
    )
    keys = {"image_size": side * patch * _MERGE, "spatial_merge_size": _MERGE}
    model.add_vision("muse-glimmer", processor, {**vit_keys(model, vit), **keys})

    tower = model.scope("v.", "vision_tower")
    _add_patches(tower.at("patch_embedder"), vit)
    tower.norm("pre_ln", "ln_pre", width, bias=True)
    for layer in model.blocks(tower, vit.num_hidden_layers, "layers"):
        _add_layer(layer, vit)
    tower.norm("post_ln", "ln_post", width, bias=True)

    after, inner_width = model.scope("mm."), config.projector_hidden_size
    after.linear("0", "vision_adapter.fc1", inner_width, width * _MERGE**2)
    after.linear("1", "vision_adapter.fc2", inner_width, inner_width)
    after.linear("2", "vision_projection", model.text_width, inner_width)
    columns = max(side // _MERGE, 1)  # of tokens, so that the table of positions is not enlarged
    rows = max(columns - 1, 1)
    unit = patch * _MERGE
    model.probes.append(Picture(columns * unit, rows * unit, _features, partial(_prepare, processor, vit)))


def _layer_types(count: int) -> list[str]:
    is_full = [number % _FULL_ATTENTION_PERIOD == 0 or number == count for number in range(1, count + 1)]
    return ["full_attention" if each else "window_attention" for each in is_full]


def _add_patches(embedder: Scope, vit: _Vision) -> None:
    """A still picture is the same in each frame of a patch, so the frames' weights add up to one kernel."""
    width, patch = vit.hidden_size, vit.patch_size
    weight = embedder.read("patch_embedding.weight", width, vit.patch_temporal * 3 * patch**2)
    frames = [take(weight, -1, columns) for columns in np.arange(weight.row_length).reshape(vit.patch_temporal, -1)]
    embedder.put("patch_embd.weight", reshape(combine(_sum, *frames), (width, 3, patch, patch)), Role.KERNEL)
    embedder.put("position_embd.weight", embedder.read("position_embedding_table.weight", vit.pos_emb_height**2, width))


def _sum(*parts: Floats) -> Floats:
    return np.asarray(np.sum(parts, axis=0), np.float32)


def _add_layer(layer: Scope, vit: _Vision) -> None:
    width, inner_width = vit.hidden_size, vit.intermediate_size
    order = paired_order(vit.num_attention_heads, vit.head_size)
    layer.norm("ln1", "norm1", width, bias=True)
    layer.linear("attn_q", "attn.q_proj", width, width, bias=True, order=order)
    layer.linear("attn_k", "attn.k_proj", width, width, bias=True, order=order)
    layer.linear("attn_v", "attn.v_proj", width, width, bias=True)
    layer.linear("attn_out", "attn.proj", width, width, bias=True)
    layer.norm("ln2", "norm2", width, bias=True)
    layer.linear("ffn_up", "mlp.fc1", inner_width, width, bias=True)
    layer.linear("ffn_down", "mlp.fc2", width, inner_width, bias=True)


def _prepare(processor: _Processor, vit: _Vision, picture: Bytes) -> Inputs:
    values = normalized(picture, processor)
    frames = np.stack([cut_into_patches(values, vit.patch_size)] * vit.patch_temporal, axis=1)
    return grid_inputs(frames.reshape(len(frames), -1), values, vit.patch_size)


def _features(model: Any, inputs: Inputs) -> Any:
    """The embeddings before their last norm, which in llama.cpp is the text model's first step."""
    parts = model.base_model
    patches = parts.vision_tower(inputs["pixel_values"], inputs["image_grid_thw"]).last_hidden_state
    return parts.vision_projection(parts.vision_adapter(patches))
