"""Account for every key of config.json, so that none which changes the computation is passed over in silence."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel

from gguf_tools.common.diagnostics import Diagnostic, major_difference, note
from gguf_tools.common.errors import raise_all, some

from .blocks.rope import Rope, rope_of, stated_parameters
from .config import Config, Decoder

# Patterns for the keys that change no output of any family.
_HARMLESS = (
    # What the model is, and which tools saved it. The source formats read their own blocks.
    r"_.*|architectures|model_type|auto_map|custom_pipelines|name_or_path|model_name|transformers_weights",
    r"(transformers|unsloth|modelopt|mlx|llamafactory|swift)_version|unsloth_fixed|transformers\.js_config",
    r"(quantization|compression|vision|audio)_config|quantization|(torch_)?dtype",
    # Tokens and labels
    r".*_token_(ids?|index)|(tokenizer|processor)_class|id2label|label2id|num_labels|problem_type|finetuning_task",
    r"sentence_transformers|sbert_ce_default_activation_function",  # what CrossEncoder does with the scores
    # Training
    r".*dropout.*|.*_pdrop|.*layerdrop|initializer_(range|factor)|init_std|gradient_checkpointing|pretraining_tp",
    r"router_(aux|z)_loss_coef|router_jitter_noise|aux_loss_alpha|seq_aux|tf_legacy_loss",
    # How transformers runs the model, and what it returns
    r"use_cache|cache_implementation|attn_implementation|chunk_size_feed_forward|torchscript|use_bfloat16|ep_size",
    r"return_dict(_in_generate)?|output_(attentions|hidden_states|router_logits|scores|past)|num_logits_to_keep",
    r"is_decoder|tie_encoder_decoder|cross_attention_hidden_size|base_model_[tpe]p_plan|keys_to_ignore_at_inference",
    # Generation
    r"do_sample|temperature|top_[kp]|typical_p|(max|min)_length|max_new_tokens|prefix|task_specific_params",
    r"num_(beams|beam_groups|return_sequences)|early_stopping|(diversity|repetition|length)_penalty|bad_words_ids",
    r"(encoder_)?no_repeat_ngram_size|(begin_)?suppress_tokens|exponential_decay_length_penalty|remove_invalid_values",
    # MTP layers are counted in the weights.
    r"num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_(layers|modules)",
)
_IS_HARMLESS = re.compile("|".join(_HARMLESS))
_ASSUMED: Mapping[str, object] = {"add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}}
# On text alone all of M-RoPE's positions are equal, so it does not matter how its sections are laid out.
_HARMLESS_IN_ROPE = {"mrope_interleaved", "max_position_embeddings", "finetuned"}
# ModelOpt's thresholds for kernels that approximate attention. In a model's own config it means something else.
_SPARSE_ATTENTION = "sparse_attention_config"
_LAYER_KINDS = ("full_attention", "sliding_attention")


def check_settings(config: Config, stated: Mapping[str, Any], *, has_own_code: bool = False) -> list[Diagnostic]:
    """Warnings of the keys in `stated` that the file goes without. Raises `Error` as `unknown_settings` does.

    The family's class in transformers ignores a key that is unknown here. `has_own_code` says that another class runs
    the model, as with `auto_map`, and that may read it.
    """
    warnings = _overruled_in_rope(config) if isinstance(config, Decoder) else []
    unknown = unknown_settings(config, stated)
    listing = some((key[:80] for key in unknown), 50)
    text = f"config.json has settings that the conversion does not know: {listing}."
    if unknown and has_own_code:
        effect = "The model's own code may read them, and so compute anything else."
        warnings.append(major_difference("unknown-config-key", listing, f"{text} {effect}"))
    elif unknown:
        warnings.append(note("ignored-config-key", listing, f"{text} The model has no code of its own to read them."))
    return warnings


def unknown_settings(config: Config, stated: Mapping[str, Any]) -> list[str]:
    """The keys in `stated` that `config`, which was made of them, does not account for.

    Raises `Error` for a key that has another value than the family assumes. A null counts as no key.
    """
    known, assumed = _keys_of(type(config)), dict(_ASSUMED)
    for base in reversed(type(config).__mro__):
        if issubclass(base, Config):
            known.update(base.harmless_keys)
            assumed.update(base.assumed_values)
    given = {key: value for key, value in stated.items() if value is not None and key not in known}
    unusual = [key for key in given if key in assumed and given[key] != assumed[key]]
    raise_all("config.json", [_refusal(key, given[key], assumed[key]) for key in unusual])

    unknown = [key for key in given if key not in assumed and not _IS_HARMLESS.fullmatch(key)]
    if _is_modelopts(given.get(_SPARSE_ATTENTION)):
        unknown = [key for key in unknown if key != _SPARSE_ATTENTION]
    return unknown + (_unknown_in_rope(config) if isinstance(config, Decoder) else [])


def _is_modelopts(block: object) -> bool:
    producer = block.get("producer") if isinstance(block, dict) else None
    return isinstance(producer, dict) and producer.get("name") == "modelopt"


def _keys_of(document: type[BaseModel]) -> set[str]:
    keys = set(document.model_fields)
    for field in document.model_fields.values():
        alias = field.validation_alias
        names = alias.choices if isinstance(alias, AliasChoices) else [alias]
        keys.update(name for name in names if isinstance(name, str))
    return keys


def _refusal(key: str, value: object, assumed: object) -> str:
    return (
        f"config.json asks for {key} {json.dumps(value):.80}, which llama.cpp's architecture cannot run: it has only "
        f"{json.dumps(assumed)}. Use another checkpoint of the model, or correct the config if it is wrong."
    )


def _unknown_in_rope(config: Decoder) -> list[str]:
    parameters = dict(config.rope_parameters or {})
    blocks = {f"rope_parameters.{kind}": parameters.pop(kind, None) for kind in _LAYER_KINDS}
    blocks |= {"rope_parameters": parameters, "rope_scaling": config.rope_scaling}
    known = _keys_of(Rope) | _HARMLESS_IN_ROPE
    unknown: list[str] = []
    for name, block in blocks.items():
        if isinstance(block, dict):
            unknown += [f"{name}.{key}" for key, value in block.items() if key not in known and value is not None]
    return unknown


def _overruled_in_rope(config: Decoder) -> list[Diagnostic]:
    """A warning if the config states a RoPE setting that transformers, and so the file, goes without."""
    blocks: dict[str, dict[str, Any]] = {}
    if config.rope_scaling and "rope_parameters" in config.model_fields_set:
        blocks["rope_parameters."] = stated_parameters(config.model_copy(update={"rope_scaling": None}))
        blocks["rope_scaling."] = config.rope_scaling
    if "rope_theta" in config.model_fields_set and "rope_theta" in stated_parameters(config):
        blocks[""] = {"rope_theta": config.rope_theta}
    if not blocks:
        return []
    used = rope_of(config).model_dump()
    used["type"] = used["rope_type"]
    lost = [
        f"{place}{key} is {value!s:.40}, but {used[key]!s:.40} is used"
        for place, block in blocks.items()
        for key, value in block.items()
        if key in used and value not in (used[key], None, "default")
    ]
    if not lost:
        return []
    text = (
        f"config.json states RoPE in several places, and transformers' choice is followed: {'; '.join(lost)}. "
        "If that is not meant, put all the settings in rope_parameters, and remove the others."
    )
    return [note("rope-overruled", "rope_parameters", text)]
