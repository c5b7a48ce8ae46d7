"""Experts that llm-compressor has stacked, as the linear layers that it quantized.

Gate and up each have scales of their own, which one fused weight could not hold. The layers are views of the stacks.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from .raw import FLOATS, RawTensor

_GRANITES = {"input_linear": "experts.gate_up_proj", "output_linear": "experts.down_proj"}
# transformers restores the published names of stacks as it saves them, and those end in `.weight`.
_RESTORED = re.compile(r"(.*\.)(\w+)\.weight\.((?:weight|input)_\w+)")
# The parts of a packed stack are `NAME.weight_scale`; those beside a bare parameter are `NAME_scale`.
_STACK = re.compile(
    r"(?P<block>.*\.)experts\.(?P<stack>gate_up|gate|up|down)_proj"
    r"(\.(?P<part>weight|(weight|input)_\w+)|(?P<suffix>_(input_)?(scale|zero_point)|_g_idx))?"
)
_ROUTERS = ("gate.weight", "gate.weight_packed", "router.weight", "router.proj.weight", "router.layer.weight")


def unstack_experts(tensors: Iterable[RawTensor]) -> list[RawTensor]:
    """The tensors, with `experts.0.gate_proj.PART` and so on in place of each `experts.gate_up_proj.PART`."""
    # Every repacked block has `novices`, the constant experts of MoNe, even if there are none.
    tensors = [_plainly_named(it) for it in tensors if it.count or not it.name.endswith(".experts.novices")]
    by_block: dict[str, list[re.Match[str]]] = defaultdict(list)
    for tensor in tensors:
        if match := _STACK.fullmatch(tensor.name):
            by_block[match["block"]].append(match)
    named = {tensor.name: tensor for tensor in tensors}
    unstacked: set[str] = set()
    for block, matches in by_block.items():
        is_packed = any(match["part"] for match in matches)
        count = _expert_count(block, named) if is_packed or _has_scales_by_layer(block, named) else 0
        for match in matches if count else ():
            tensors += _linear_layers(named[match[0]], match, count)
            unstacked.add(match[0])
    return [tensor for tensor in tensors if tensor.name not in unstacked]


def _plainly_named(tensor: RawTensor) -> RawTensor:
    if match := _RESTORED.fullmatch(tensor.name):
        return replace(tensor, name=f"{match[1]}{_GRANITES.get(match[2], match[2])}.{match[3]}")
    return tensor


def _has_scales_by_layer(block: str, named: dict[str, RawTensor]) -> bool:
    """Whether 8-bit experts were repacked, which leaves bare parameters with the scales of the layers beside them.

    Not so if the parameters have their inputs first, since the scales then no longer lie as the weights do.
    """
    first = "gate_up_proj" if f"{block}experts.gate_up_proj_scale" in named else "up_proj"
    scale, weight, down = (named.get(f"{block}experts.{name}") for name in (f"{first}_scale", first, "down_proj"))
    if scale is None:
        return False
    if weight is None or down is None:
        return f"{block}experts.{first}_packed" not in named
    has_outputs_first = weight.shape[2:] == down.shape[1:2]
    return has_outputs_first and (weight.dtype in FLOATS or scale.shape[1:] == (2,))


def _expert_count(block: str, named: dict[str, RawTensor]) -> int:
    """The first axis of a stack. Where all experts' rows are one matrix, only the router tells. 0 if nothing does."""
    stacks = [named.get(f"{block}experts.down_proj{ending}") for ending in ("", ".weight", ".weight_packed")]
    routers = [named.get(block + name) for name in _ROUTERS]
    counts = [it.shape[0] for it in stacks if it and it.count and len(it.shape) == 3]
    counts += [it.shape[0] for it in routers if it and it.count and len(it.shape) == 2]
    return counts[0] if counts else 0


def _linear_layers(tensor: RawTensor, match: re.Match[str], count: int) -> Iterator[RawTensor]:
    suffix = match["suffix"] or ""
    part = match["part"] or (suffix[1:] if suffix.startswith("_input") else f"weight{suffix}")
    if part == "weight_shape":  # it may be the stack's or each layer's, and the codes' own shape is checked anyway
        return
    layers = match["stack"].split("_")
    pieces = _cut(tensor, part, count, len(layers))
    for index in range(count * len(layers)):
        expert, layer = divmod(index, len(layers))
        name = f"{match['block']}experts.{expert}.{layers[layer]}_proj.{part}"
        yield replace(pieces[index * len(pieces) // (count * len(layers))], name=name)


def _cut(tensor: RawTensor, part: str, count: int, layers: int) -> list[RawTensor]:
    """One piece for each layer; or fewer, which neighbours share. A tensor that fits no cut is refused later, whole."""
    pieces, rows = count * layers, math.prod(tensor.shape[:-1])
    if tensor.is_transposed or (part == "weight_g_idx" and rows == 1):
        return [tensor]
    shape: tuple[int, ...]
    if tensor.count == count:
        pieces, shape = count, (1,)
    elif rows % pieces == 0 and part != "weight_g_idx":
        shape = (rows // pieces, *tensor.shape[-1:])
    elif tensor.count % pieces == 0 and len(tensor.shape) < 3:
        shape = (tensor.count // pieces,)
    else:
        return [tensor]
    return [replace(tensor, shape=shape, offset=tensor.offset + at * tensor.size // pieces) for at in range(pieces)]
