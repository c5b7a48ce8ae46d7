"""Kimi K3.1."""

from dataclasses import replace

from . import kimi_k3

_INDEXER_KEYS = ("attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k")

ARCHITECTURE = replace(
    kimi_k3.ARCHITECTURE,
    own_keys=kimi_k3.ARCHITECTURE.own_keys + _INDEXER_KEYS,
    key_defaults={"attention.layer_norm_epsilon": 1e-5, "attention.indexer.types": True},
)
