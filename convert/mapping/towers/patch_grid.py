"""What the towers share that take a picture of any size, and turn Q and K by each patch's row and column."""

from typing import Any

import numpy as np

from gguf_tools.common.arrays import Bytes, Floats, Indices
from gguf_tools.storage.documents import Document
from gguf_tools.tensors.operations import take

from ...checkpoint.fields import Positive, Size
from ..blocks.attention import paired_order
from ..builder import Role, Scope
from .builder import Projector
from .probes import Inputs
from .processor import Normalization
from .vit import Vit

_THETA = 10000.0  # libmtmd reads no key for it


class _Rope(Document):
    rope_theta: Positive | None = None


class RotaryVit(Vit):
    """A `vision_config` with RoPE over rows and columns."""

    patch_size: Size = 14
    rope_theta: Positive = _THETA
    rope_parameters: _Rope | None = None

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.hidden_size // self.num_attention_heads


def require_usual_rope(model: Projector, vit: RotaryVit) -> None:
    """Refuse RoPE that libmtmd would compute otherwise."""
    theta = (vit.rope_parameters and vit.rope_parameters.rope_theta) or vit.rope_theta
    model.require(theta == _THETA, f"a RoPE base of {theta:g} in the vision tower")
    model.require(vit.head_size % 4 == 0, f"RoPE in heads of {vit.head_size}")


def spelling(scope: Scope, published: str, renamed: str) -> str:
    """The name that the checkpoint has. transformers renames many on loading, and may be told to save them so."""
    return renamed if scope.has(renamed) and not scope.has(published) else published


def add_paired_qkv(layer: Scope, vit: RotaryVit, fused: str, attention: str, order: Indices) -> None:
    """Q, K and V of a tower that is published with one matrix for them, and whose RoPE turns neighbours together.

    `fused` begins the names of that weight and its bias. transformers splits it into modules of `attention`, and puts
    the two of each pair half a head apart. `order` rearranges the published rows of Q and of K.
    """
    width = vit.hidden_size
    if layer.has(f"{attention}.q_proj."):
        order = paired_order(vit.num_attention_heads, vit.head_size)[order]
        layer.linear("attn_q", f"{attention}.q_proj", width, width, bias=True, order=order)
        layer.linear("attn_k", f"{attention}.k_proj", width, width, bias=True, order=order)
        layer.linear("attn_v", f"{attention}.v_proj", width, width, bias=True)
        return
    rows = np.concatenate([order, width + order, 2 * width + np.arange(width)])
    layer.put("attn_qkv.weight", take(layer.read(f"{fused}weight", 3 * width, width), -2, rows), Role.MATMUL)
    layer.put("attn_qkv.bias", take(layer.read(f"{fused}bias", 3 * width), -1, rows))


def add_scaled_layer(layer: Scope, vit: RotaryVit) -> None:
    """The norms, the layer scales and the feed-forward network of a layer of Meta's Perception Encoder."""
    width, inner_width = vit.hidden_size, vit.intermediate_size
    layer.norm("ln1", spelling(layer, "ln_1", "layernorm_before"), width, bias=True)
    layer.norm("ln2", spelling(layer, "ln_2", "layernorm_after"), width, bias=True)
    for index in (1, 2):
        layer.put(f"ls{index}.weight", layer.read(spelling(layer, f"ls_{index}.gamma", f"lambda_{index}"), width))
    layer.linear("ffn_up", spelling(layer, "mlp.c_fc", "mlp.fc1"), inner_width, width, bias=True)
    layer.linear("ffn_down", spelling(layer, "mlp.c_proj", "mlp.fc2"), width, inner_width, bias=True)


def warn_of_token_limit(model: Projector, stated: int | None, fixed: int) -> None:
    """Warn if the processor allows a picture another number of tokens than the one that libmtmd has built in."""
    if stated is not None and stated != fixed:
        model.warnings.append(
            f"The processor gives a picture at most {stated} tokens, but llama.cpp gives it {fixed}, and reads no key "
            f"for that. Run it with --image-max-tokens {stated}."
        )


def normalized(picture: Bytes | Floats, processor: Normalization) -> Floats:
    """Height x width x 3 values, as a processor makes them of a picture that it need not resample."""
    values = picture * (processor.rescale_factor if processor.do_rescale else 1.0)
    if processor.do_normalize:
        values = (values - np.array(processor.image_mean)) / np.array(processor.image_std)
    return np.asarray(values, np.float32)


def padded(picture: Bytes, multiple: int, fill: float) -> Floats:
    """A picture that is filled up, below and to the right, to sides that are multiples."""
    height, width, _ = picture.shape
    margins = ((0, -height % multiple), (0, -width % multiple), (0, 0))
    return np.pad(picture.astype(np.float32), margins, constant_values=fill)


def cut_into_patches(values: Floats, patch: int, merge: int = 1) -> Floats:
    """Patches x 3 x patch x patch values. The squares of merge x merge patches follow each other row by row."""
    height, width, _ = values.shape
    side = patch * merge
    by_square = values.reshape(height // side, merge, patch, width // side, merge, patch, 3)
    return by_square.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch, patch)


def grid_inputs(patches: Floats, values: Floats, patch: int) -> Inputs:
    """A processor's output for the patches that were cut from a picture's values."""
    import torch

    height, width, _ = values.shape
    inputs: dict[str, Any] = {"pixel_values": torch.tensor(patches)}
    return inputs | {"image_grid_thw": torch.tensor([[1, height // patch, width // patch]])}
