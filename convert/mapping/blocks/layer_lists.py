"""Settings that differ from layer to layer, in a config and in llama.cpp's keys."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypeVar

from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, array

from ..builder import Model
from ..config import Decoder

T = TypeVar("T")
MlpKinds: TypeAlias = list[Literal["dense", "sparse"]]  # transformers' `mlp_layer_types`


def for_each_layer(config: Decoder, key: str, values: Sequence[T]) -> list[T]:
    """The entries for the model's own layers, without any for MTP layers. Raises `Error` if there are too few."""
    count = config.num_hidden_layers
    if len(values) < count:
        raise Error(f"config.json: {key} has {len(values)} entries for {count} layers. Correct it.")
    return list(values[:count])


def sparse_layers(
    config: Decoder, kinds: MlpKinds | None, frequencies: list[int] | None, leading_dense: int
) -> list[bool]:
    """Which layers have experts: by `mlp_layer_types`, else by `moe_layer_freq`, else all after `leading_dense`."""
    if kinds is not None:
        return [kind == "sparse" for kind in for_each_layer(config, "mlp_layer_types", kinds)]
    if frequencies is not None:
        return [bool(flag) for flag in for_each_layer(config, "moe_layer_freq", frequencies)]
    return [index >= leading_dense for index in range(config.num_hidden_layers)]


def set_leading_dense(model: Model, is_sparse: list[bool]) -> int:
    """Write and return how many dense layers come first. A dense layer after a sparse one is refused."""
    count = is_sparse.count(False)
    model.require(all(is_sparse[count:]), "a dense layer after one with experts")
    model.set({"leading_dense_block_count": count})
    return count


def set_swiglu_limits(model: Model, routed: list[float], shared: list[float]) -> None:
    """Write where each layer clamps its experts' gate and up; zero for nowhere. `shared` is for dense blocks too."""
    model.keys[f"{model.architecture}.swiglu_clamp_exp"] = array(Kind.FLOAT32, routed)
    model.keys[f"{model.architecture}.swiglu_clamp_shexp"] = array(Kind.FLOAT32, shared)
