"""Summarize what a model holds."""

import contextlib
import math
import re
from collections import defaultdict

from ..common.errors import Error
from ..container.header import TensorInfo
from ..container.parts import GgufModel
from ..runtimes.precision import read_tags
from ..tensors.names import KV_SCALE_SUFFIXES, SCALE_SUFFIXES
from ..writing.report import readable
from .report import Activation, Gpu, MmqPrec, RoleSize, TokenizerSummary

# The first match decides.
_ROLES = {
    "vision and audio": r"^(v|a|mm|vit|proj)\.",
    "norms and biases": r"norm|\.bias$",
    "embedding": r"embd|token_types",
    "output": r"(^|^lm\.)output\.",
    "routers": r"ffn_gate_inp",
    "experts": r"_exps\.",
    "attention": r"attn_",
    "feed-forward": r"ffn_",
    "state space": r"ssm_",
    "other": r"",
}


def text_at(model: GgufModel, key: str) -> str | None:
    return readable(str(model.metadata[key].decode())[:500]) if key in model.metadata else None


def role_sizes(model: GgufModel) -> list[RoleSize]:
    groups: dict[str, list[TensorInfo]] = defaultdict(list)
    patterns = {role: re.compile(pattern) for role, pattern in _ROLES.items()}
    for name, tensor in model.tensors.items():
        groups[next(role for role, pattern in patterns.items() if pattern.search(name))].append(tensor)
    sizes = []
    for role, tensors in groups.items():
        weights = [tensor for tensor in tensors if not tensor.name.endswith(SCALE_SUFFIXES + KV_SCALE_SUFFIXES)]
        parameters, size = sum(math.prod(tensor.shape) for tensor in weights), sum(tensor.size for tensor in tensors)
        sizes.append(
            RoleSize(
                role=role,
                tensors=len(tensors),
                parameters=parameters,
                size_bytes=size,
                bits_per_weight=8 * size / max(parameters, 1),
                types=sorted({tensor.type.name for tensor in weights}),
            )
        )
    return sorted(sizes, key=lambda each: -each.size_bytes)


def tokenizer_summary(model: GgufModel) -> TokenizerSummary | None:
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    if tokens is None:
        return None
    return TokenizerSummary(
        model=text_at(model, "tokenizer.ggml.model"),
        pre=text_at(model, "tokenizer.ggml.pre"),
        tokens=tokens.length or 0,
        has_chat_template="tokenizer.chat_template" in model.metadata,
    )


def activations(model: GgufModel, gpu: Gpu, mmq_prec: MmqPrec) -> list[Activation]:
    tags = {}
    with contextlib.suppress(Error):  # it is reported among the problems
        tags = read_tags(model.metadata)
    found = []
    for name, tensor in model.tensors.items():
        if tensor.type.is_fp4:
            allowed = tags.get(name, True)
            uses_4_bits = gpu == "blackwell" and {"auto": allowed, "q4": True, "q8": False}[mmq_prec]
            precision = "W4A4" if uses_4_bits else "W4A8"
            found.append(Activation(name=readable(name), type=tensor.type.name, prec_a4=allowed, precision=precision))
    return found
