"""Which norm or matmul feeds which, as mlx-lm's `ScaleConfig` and llm-compressor's mappings state it.

The blocks declare it as they map a layer. A family may add to a layer what no block knows of, so a declaration is kept
only where nothing else could read the same output.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from gguf_tools.container.values import Metadata
from gguf_tools.tensors.names import FUSED, layer_of, without_layer

from .builder import Feed, Mapped, Model

# The weights that read the input of a layer's first block, be that attention, a recurrence or a convolution.
ATTENTION = (
    *("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_q_a", "attn_kv_a_mqa", "indexer.attn_k"),
    *("indexer.proj", "ssm_in", "ssm_ba", "ssm_alpha", "ssm_beta", "ssm_f_a", "ssm_g_a", "shortconv.in_proj"),
    "indexer_compressor_gate",
)
# Those that read the input of its feed-forward block: dense, routed or shared, and the routers.
FEED_FORWARD = (
    *("ffn_gate", "ffn_up", "ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps", "ffn_gate_shexp", "ffn_up_shexp"),
    *("ffn_gate_inp", "ffn_gate_inp_shexp"),
)
BOTH_BLOCKS = ATTENTION + FEED_FORWARD
# The other modules that are known to read no declared output, unless they are among its consumers.
_BYSTANDERS = re.compile(
    r"attn_(output|sinks|(q|k|kv_a)_norm|(k|v|kv)_b)|indexer\.k_norm|ffn_down(_exps|_shexp)?|exp_probs_b"
    r"|ssm_(a|d|dt|x|out|[fg]_b|conv1d(_[qkv])?|((b|c|dt)_)?norm)|shortconv\.(conv|out_proj)"
    r"|post_(attention_|ffw_)?norm|inp_gate|proj|layer_output_scale"
    r"|attn_ssmax|indexer\.(q_norm|ssmax)|indexer_compressor_ape|hc_(attn|ffn)_(base|fn|scale)"
    r"|(attn|layer)_output_norm"
)
# A clamp does not commute with a factor. For the start of each such key, the start of the clamped modules' names.
_CLAMPS = {"attention.clamp_kqv": ("attn_v", "attn_qkv"), "swiglu_clamp": ("ffn_up",)}


def sure_feeds(model: Model) -> tuple[Feed, ...]:
    """Those of the model's declarations that are sure to be true and complete, with only the tensors that it has."""
    return sure_among(model.feeds, model.tensors, (*model.used_otherwise, *clamped(model.architecture, model.keys)))


def sure_among(candidates: Iterable[Feed], tensors: Mapping[str, Mapped], unfit: tuple[str, ...]) -> tuple[Feed, ...]:
    """The candidates that no other tensor could read. `unfit` has the starts of the names that feed nothing."""
    modules: dict[int | None, set[str]] = defaultdict(set)
    for name in tensors:
        modules[layer_of(name)].add(_module(name))
    declared: dict[int | None, list[Feed]] = defaultdict(list)
    for feed in candidates:
        producers, consumers = (_among(names, tensors) for names in (feed.producers, feed.consumers))
        if producers and consumers:
            declared[layer_of(producers[0])].append(replace(feed, producers=producers, consumers=consumers))

    sure = []
    for layer, feeds in declared.items():
        fed = {_module(name) for feed in feeds for name in feed.consumers}
        others = modules[layer] - fed - {_module(feed.producers[0]) for feed in feeds}
        if not all(module in BOTH_BLOCKS or _BYSTANDERS.fullmatch(module) for module in others):
            continue
        knows_all_inputs = modules[layer].intersection(BOTH_BLOCKS) <= fed
        for feed in feeds:
            is_norm = len(tensors[feed.producers[0]].source.shape) == 1
            if _fits(feed, tensors) and not _module(feed.producers[0]).startswith(unfit):
                sure += [feed] if knows_all_inputs or not is_norm else []
    return tuple(sure)


def _module(name: str) -> str:
    return re.sub(r"\.(weight|bias|[kv]_scale)$", "", without_layer(name))


def _among(names: Iterable[str], tensors: Mapping[str, Mapped]) -> tuple[str, ...]:
    return tuple(name for name in names if name in tensors)


def clamped(architecture: str, keys: Metadata) -> tuple[str, ...]:
    """The starts of the names of the modules whose outputs llama.cpp clamps."""
    return tuple(
        module
        for start, modules in _CLAMPS.items()
        for key, value in keys.items()
        if key.startswith(f"{architecture}.{start}") and np.any(value.decode())
        for module in modules
    )


def _fits(feed: Feed, tensors: Mapping[str, Mapped]) -> bool:
    """An FP8 cache's scale was calibrated for the values as they are."""
    has_cache_scale = f"blk.{layer_of(feed.producers[0])}.attn_v.v_scale" in tensors
    if has_cache_scale and _module(feed.producers[0]) in ("attn_v", "attn_qkv"):
        return False
    return all(tensors[name].source.row_length == len(feed.outputs) * feed.repeats for name in feed.consumers)


def after_fusion(feeds: Iterable[Feed], before: Mapping[str, Mapped], after: Mapping[str, Mapped]) -> tuple[Feed, ...]:
    """The feeds of the tensors `before`, for those `after` some were joined as `names.FUSED` has it."""
    fused = []
    for feed in feeds:
        producers = tuple(_place(name, before, after)[0] for name in feed.producers)
        consumers = tuple(dict.fromkeys(_place(name, before, after)[0] for name in feed.consumers))
        _, first = _place(feed.producers[0], before, after)
        outputs = range(first + feed.outputs.start, first + feed.outputs.stop)
        fused.append(replace(feed, producers=producers, consumers=consumers, outputs=outputs))
    return tuple(fused)


def _place(name: str, before: Mapping[str, Mapped], after: Mapping[str, Mapped]) -> tuple[str, int]:
    """The tensor that now holds one, and the first of its outputs there."""
    if name in after:
        return name, 0
    prefix, module, suffix = f"blk.{layer_of(name)}.", _module(name), name.rpartition(".")[2]
    whole = next(each for each, parts in FUSED.items() if module in parts and f"{prefix}{each}.{suffix}" in after)
    earlier = FUSED[whole][: FUSED[whole].index(module)]
    return f"{prefix}{whole}.{suffix}", sum(before[f"{prefix}{part}.weight"].source.matrix_rows for part in earlier)
