"""The first Ling and Ring. Ling 2.0's configs give the same model type, so the class decides."""

from functools import partial

import numpy as np

from gguf_tools.container.types import F32
from gguf_tools.tensors.elementwise import apply
from gguf_tools.tensors.sources import row_spans

from ..checkpoint.fields import Count, Flag, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, experts, fused_attention, hyperparameters, norms
from ..mapping.blocks.experts import SparseDecoder
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.blocks.sparse_mlp import MlpNames, add_sparse
from ..mapping.builder import Model, Role
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_HEAD_EPSILON = 1e-7


class BailingMoe(SparseDecoder):
    """The keys of the published configs."""

    harmless_keys = {"max_window_layers"}
    assumed_values = {
        "first_k_dense_replace": 0,
        **dict.fromkeys(("use_bias", "use_qkv_bias", "norm_softmax", "use_sliding_window"), False),
    }
    in_transformers = InTransformers(exists=False)

    max_position_embeddings: Length
    rms_norm_eps: Positive = 1e-5
    num_shared_experts: Count | None = 0
    norm_topk_prob: Flag = True
    norm_head: Flag = False
    sliding_window: Size | None = None  # it counts only with `use_sliding_window`


@family(BailingMoe, "bailing_moe_v1", "BailingMoeForCausalLM")
def bailing_moe(model: Model, config: BailingMoe) -> None:
    """Map a Ling, which has routed and shared experts in every layer."""
    hidden, width, used = config.hidden_size, config.moe_intermediate_size, config.num_experts_per_tok
    shared = config.num_shared_experts or 0
    hyperparameters.set_architecture(model, "bailingmoe", config)
    model.require(shared, "no shared expert")
    model.require(not config.attention_bias, "attention_bias")
    add_rope(model, rope_of(config), config.head_size)
    experts.set_counts(model, config.n_routed_experts, used, width)
    # The model leaves a lone expert's weight as it is.
    model.set({"expert_shared_count": shared, "expert_weights_norm": config.norm_topk_prob and used > 1})
    embeddings.add_with_head(model, config, "word_embeddings", can_tie=False)
    if config.norm_head and model.weights:
        _normalize_head(model)
    model.root.norm("output_norm", "norm", hidden)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden)
        fused_attention.add_split(layer.at("attention"), config, "query_key_value", "dense")
        attention.add_kv_cache_scales(layer.at("attention"))
        add_sparse(layer.at("mlp"), config, MlpNames(), width * shared)


def _normalize_head(model: Model) -> None:
    """Scale each of the head's columns to unit length, as the model does when it runs."""
    head = model.tensors["output.weight"].source
    squares = np.zeros(head.row_length)
    for start, stop in () if model.folder.is_only_planned else row_spans(head, F32):  # a dry run reads no weights
        squares += np.square(head.floats(start, stop), dtype=np.float64).sum(0)
    factors = (1 / (np.sqrt(squares) + _HEAD_EPSILON)).astype(np.float32)
    model.root.put("output.weight", apply(head, partial(np.multiply, factors)), Role.MATMUL)
