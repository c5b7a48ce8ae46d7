"""Metis 1.6: Mamba-2 and attention layers that each token passes several times, with a memory of its own passes."""

import math

import numpy as np
from pydantic import Field

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.elementwise import times
from gguf_tools.tensors.operations import take, transpose
from gguf_tools.tensors.sources import constant

from ..checkpoint.fields import Count, Flag, Layers, Length, Positive, Size
from ..mapping.blocks import embeddings, experts, hybrid, hyperparameters
from ..mapping.blocks.mamba import Mamba2Mixer, add_mamba2, set_mamba2_keys
from ..mapping.blocks.small_weights import read_values
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class Metis(Decoder):
    """The keys and defaults of the model's own `Metis16Config`."""

    harmless_keys = {"mamba_chunk_size", "min_routed_k"}
    in_transformers = InTransformers(exists=False)

    vocab_size: Size = 65536
    hidden_size: Size = 2560
    intermediate_size: Size = Field(512, validation_alias="expert_intermediate_size")
    num_hidden_layers: Layers = 20
    num_attention_heads: Size = 40
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Length = 131072
    tie_word_embeddings: Flag = True
    attention_layer_indices: list[Count]
    attention_pass_lora_rank: Size = 8
    mamba_d_state: Size = 128
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    mamba_head_dim: Size = 64
    mamba_n_groups: Size = 8
    mamba_norm_eps: Positive = 1e-5
    n_streams: Size = 4
    mhc_pass_embedding_dim: Size = 64
    mhc_sinkhorn_iterations: Layers = 8
    latent_dim: Size = 1024
    n_routed_experts: Size = Field(192, gt=1)
    num_experts_per_tok: Size = 4
    max_routed_k: Size = 8
    shared_expert_intermediate_size: Size = 512
    route_feature_dim: Size = 256
    memory_dim: Size = 256
    num_passes: Layers = 2
    max_passes: Layers = 5
    continuation_logit_limit: Positive = 4.0

    @property
    def mixer(self) -> Mamba2Mixer:
        """The settings of the Mamba layers."""
        inner = self.mamba_expand * self.hidden_size
        return Mamba2Mixer(
            hidden_size=self.hidden_size,
            inner_size=inner,
            state_size=self.mamba_d_state,
            conv_kernel=self.mamba_d_conv,
            has_conv_bias=True,
            heads=max(inner // self.mamba_head_dim, 1),
            groups=self.mamba_n_groups,
            time_step_limit=(0, None),
        )


@family(Metis, "metis16", "Metis16ForCausalLM")
def metis(model: Model, config: Metis) -> None:
    """Map a Metis 1.6. llama.cpp counts a layer for each pass through one, and the file holds its weights once."""
    root, hidden = model.root, config.hidden_size
    _set_keys(model, config)
    embeddings.add_with_head(model, config, "embedding")
    root.norm("output_norm", "final_norm", hidden)
    if model.weights is None:
        return
    root.put("stream_embd.weight", transpose(root.read("stream_embeddings", config.n_streams, hidden)))
    _add_memory(root.at("depth_memory"), config)
    _add_by_input(root, "cont_hidden", "continuation.hidden", "route", config)
    root.linear("cont_output", "continuation.output", 1, config.route_feature_dim, bias=True, role=Role.FLOAT)
    passes = read_values(root, "pass_embeddings", config.max_passes, config.mhc_pass_embedding_dim)[: config.num_passes]
    for layer in model.layers(config.num_hidden_layers):
        _add_connection(layer.at("mixer_connection"), "attn", config, passes)
        _add_connection(layer.at("moe_connection"), "ffn", config, passes)
        if layer.index in config.attention_layer_indices:
            _add_attention(layer.at("mixer"), config)
        else:
            add_mamba2(layer.at("mixer.impl.mixer"), config.mixer)
        _add_experts(layer.at("moe"), config)
    # These would choose the number of passes and of experts, which the model's own code also takes from the config.
    root.leave_out(r"depth_budget\.|layers\.\d+\.moe\.k_(router|budget)\.")


def _set_keys(model: Model, config: Metis) -> None:
    layers, passes = config.num_hidden_layers, config.num_passes
    hyperparameters.set_architecture(model, "metis16", config)
    model.require(not config.attention_bias, "attention_bias")
    model.require(passes <= config.max_passes, "more num_passes than max_passes")
    model.require(config.num_experts_per_tok <= config.max_routed_k, "more num_experts_per_tok than max_routed_k")
    attends = [index in config.attention_layer_indices for index in range(layers)]
    model.require(sum(attends) == len(config.attention_layer_indices), "attention_layer_indices that name no layer")
    hybrid.set_attending_layers(model, config, attends * passes)
    set_mamba2_keys(model, config.mixer)
    experts.set_counts(model, config.n_routed_experts, config.num_experts_per_tok, config.intermediate_size)
    model.set(
        {
            "block_count": layers * passes,
            "ssm.norm_epsilon": config.mamba_norm_eps,
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
            "moe_latent_size": config.latent_dim,
            "hyper_connection.count": config.n_streams,
            "attention.pass_lora_rank": config.attention_pass_lora_rank,
            "metis.pass_count": passes,
            "metis.memory_length": config.memory_dim,
            "metis.route_length": config.route_feature_dim,
            "metis.continuation_logit_limit": config.continuation_logit_limit,
        }
    )


def _add_memory(block: Scope, config: Metis) -> None:
    """It steers every layer and is small, so it stays F32."""
    hidden, size, features = config.hidden_size, config.memory_dim, config.route_feature_dim
    block.linear("depth_mem_state_write", "state_write", size, hidden, role=Role.FLOAT)
    for name, inputs in (("query", hidden), ("key", size), ("value", size)):
        block.linear(f"depth_mem_{name}", name, size, inputs, bias=True, role=Role.FLOAT)
    block.linear("depth_mem_out", "output", hidden, size, bias=True, role=Role.FLOAT)
    _add_by_input(block, "depth_mem_route", "route_projection", "hist", config)
    block.put("depth_mem_stream_gate.weight", times(block.read("stream_gate", config.n_streams, hidden), hidden**-0.5))
    block.put("depth_mem_stream_gate.bias", block.read("stream_gate_bias", config.n_streams))

    # After the routing features come the share of experts in use, which is constant, and the router's entropy, which
    # llama.cpp does not divide by its maximum.
    metadata = read_values(block, "metadata_write.weight", size, features + 4)
    metadata[:, features + 1] /= math.log(config.n_routed_experts)
    block.put(
        "depth_mem_meta_write.weight", constant(block.origin + "metadata_write", np.delete(metadata, features, 1))
    )
    offset = read_values(block, "state_write.bias", size) + read_values(block, "metadata_write.bias", size)
    offset += metadata[:, features] * (config.num_experts_per_tok / config.max_routed_k)
    # Each pass writes an entry after every attention layer, and one at its end.
    passes = read_values(block, "pass_embeddings", config.max_passes, size)[: config.num_passes, None]
    places = read_values(block, "anchor_embeddings", len(config.attention_layer_indices) + 1, size)
    entries = (offset + passes + places).reshape(-1, size)
    block.put("depth_mem_entry_bias.weight", constant(block.origin + "anchor_embeddings", entries))


def _add_by_input(block: Scope, name: str, module: str, last: str, config: Metis) -> None:
    """Map a linear layer over three states and the routing features. llama.cpp takes a matrix for each of the four."""
    hidden, features = config.hidden_size, config.route_feature_dim
    weight = block.read(f"{module}.weight", features, 3 * hidden + features)
    parts = np.split(np.arange(weight.row_length), [hidden, 2 * hidden, 3 * hidden])
    for part, columns in zip(("state", "retr", "diff", last), parts, strict=True):
        block.put(f"{name}_{part}.weight", take(weight, -1, columns))
    block.put(f"{name}.bias", block.read(f"{module}.bias", features))


def _add_connection(block: Scope, name: str, config: Metis, passes: Floats) -> None:
    """How the streams are mixed, read and written depends only on the pass, so llama.cpp takes the results."""
    streams = config.n_streams
    outputs = streams * (streams + 2)
    controller = read_values(block, "controller.weight", outputs, config.mhc_pass_embedding_dim)
    shifts = passes.astype(np.float64) @ controller.T  # in float32, the last bit would depend on the CPU
    shifts += read_values(block, "controller.bias", outputs)
    mix, read, write = np.split(shifts, [outputs - 2 * streams, outputs - streams], axis=1)
    mix = mix.reshape(-1, streams, streams) + read_values(block, "mix_logits", streams, streams)
    for _ in range(config.mhc_sinkhorn_iterations):
        mix = _log_softmax(_log_softmax(mix, -1), -2)
    read = _log_softmax(read + read_values(block, "read_logits", streams), -1)
    write = _log_softmax(write + read_values(block, "write_logits", streams), -1)
    for part, logarithms in (("mix", mix), ("read", read), ("write", write)):
        block.put(f"hc_{name}_{part}.weight", constant(f"{block.origin}{part}_logits", np.exp(logarithms)))
    block.norm(f"{name}_norm", "norm", config.hidden_size)


def _log_softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    shifted: np.ndarray = logits - np.logaddexp.reduce(logits, axis=axis, keepdims=True)
    return shifted


def _add_attention(block: Scope, config: Metis) -> None:
    """A low-rank update of Q, K and V has another strength in each pass."""
    hidden, rank, rows = config.hidden_size, config.attention_pass_lora_rank, config.q_size + 2 * config.kv_size
    block.linear("attn_qkv", "qkv", rows, hidden)
    block.linear("attn_output", "out", hidden, config.q_size)
    block.linear("attn_pass_lora_down", "pass_lora_down", rank, hidden, role=Role.FLOAT)
    block.linear("attn_pass_lora_up", "pass_lora_up", rows, rank, role=Role.FLOAT)
    gates = read_values(block, "pass_gates", config.max_passes)[: config.num_passes]
    block.put("attn_pass_gate.weight", constant(block.origin + "pass_gates", np.tanh(gates, dtype=np.float64)))


def _add_experts(block: Scope, config: Metis) -> None:
    count, latent, features = config.n_routed_experts, config.latent_dim, config.route_feature_dim
    width, shared = config.intermediate_size, config.shared_expert_intermediate_size
    block.linear("ffn_latent_down", "latent_down", latent, config.hidden_size)
    block.linear("ffn_latent_up", "latent_up", config.hidden_size, latent)
    experts.add_router(block, count, latent + features, "expert_router", bias=True)
    block.put("exp_probs_b.bias", block.read("selection_bias", count))
    block.put("ffn_exp_embd.weight", block.read("expert_embeddings", count, features))
    routed = block.at("local_experts")
    block.put("ffn_gate_up_exps.weight", routed.read("gate_up.weight", count, 2 * width, latent), Role.MATMUL)
    block.put("ffn_down_exps.weight", routed.read("down.weight", count, latent, width), Role.MATMUL)
    gate, up = experts.split_gate_up(block.read("shared_expert.gate_up.weight", 2 * shared, latent))
    experts.put_projections(block, gate, up, block.read("shared_expert.down.weight", latent, shared), "_shexp")
