"""The indexer of DeepSeek's sparse attention (DSA), which picks the `index_topk` tokens that each token attends to."""

from typing import Literal

from ...checkpoint.fields import Count, Size
from ..builder import Model, Scope
from ..config import Decoder

# transformers' name, and its earlier ones.
_LAYER_TYPES = {"indexed_attention", "deepseek_sparse_attention", "sparse_attention"}
_SMALLEST_HEAD = 64


class Indexed(Decoder):
    """The sizes of an indexer, whose queries come from the attention's own low-rank Q, if it has one."""

    q_lora_rank: Size | None = 1536
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048


class SharesIndexers(Indexed):
    """Three ways to say which layers have an indexer. The first that is given counts."""

    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: str | list[Literal["full", "shared"]] | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2

    @property
    def has_indexer(self) -> list[bool]:
        """Which layers have an indexer of their own."""
        if listed := self.indexer_types or self.index_topk_pattern:
            return [kind in ("full", "F") for kind in listed]
        period, offset = max(self.index_topk_freq, 1), self.index_skip_topk_offset
        return [max(index + 1 - offset, 0) % period == 0 for index in range(self.num_hidden_layers)]


def set_sizes(model: Model, config: Indexed, *, uses_hadamard: bool = True) -> None:
    """Write the indexer's keys. Most architectures turn its heads by a Hadamard matrix, which limits their size."""
    size = config.index_head_dim
    model.require(config.is_causal is not False, "sparse attention with is_causal false")
    if uses_hadamard:
        model.require(size >= _SMALLEST_HEAD and size.bit_count() == 1, f"an index_head_dim of {size}")
    model.set(
        {
            "attention.indexer.head_count": config.index_n_heads,
            "attention.indexer.key_length": size,
            "attention.indexer.top_k": config.index_topk,
        }
    )


def require_every_layer_sparse(model: Model, config: Indexed) -> None:
    """Refuse `layer_types` that name any other attention."""
    model.require(_LAYER_TYPES.issuperset(config.layer_types or ()), "layers without sparse attention")


def set_owners(model: Model, config: Indexed, has_indexer: list[bool]) -> None:
    """Write which layers have an indexer. Each of the others reuses the choice of the last one before it."""
    count = config.num_hidden_layers
    model.require(len(has_indexer) == count, f"{len(has_indexer)} indexer_types for {count} layers")
    model.require(has_indexer[0], "a first layer with no indexer")
    model.set({"attention.indexer.types": has_indexer})


def add_queries(block: Scope, config: Indexed) -> None:
    """Map the indexer's queries, and the small matrix that weights its heads."""
    heads, inputs = config.index_n_heads, config.q_lora_rank or config.hidden_size
    block.linear("indexer.attn_q_b", "wq_b", heads * config.index_head_dim, inputs)
    block.linear("indexer.proj", "weights_proj", heads, config.hidden_size)


def add_indexer(layer: Scope, config: Indexed, module: str = "self_attn.indexer") -> None:
    """Map a layer's indexer."""
    block = layer.at(module)
    add_queries(block, config)
    block.linear("indexer.attn_k", "wk", config.index_head_dim, config.hidden_size)
    block.norm("indexer.k_norm", "k_norm", config.index_head_dim, bias=True)
