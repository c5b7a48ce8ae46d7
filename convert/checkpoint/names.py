"""One name for a tensor or a module, whatever wrapped the model when it was saved."""

import re
from collections.abc import Collection, Iterable

from gguf_tools.common.errors import Error

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fp32_params)\.")
_TEXT_MODELS = "language_model|text_model|thinker|llm"  # what multimodal models call theirs
_STACKS = "model|transformer|backbone|gpt_neox|bert|distilbert|roberta"  # what classes with a head call their layers
_PREFIXES = re.compile(rf"((module|base_model|{_STACKS}|{_TEXT_MODELS})(\.|$))*")


def canonical(name: str) -> str:
    """The name without wrappers and prefixes: `_orig_mod.model.layers.0.mlp` becomes `layers.0.mlp`."""
    name = _WRAPPERS.sub("", name)
    return name[len(prefix_of(name)) :]


def prefix_of(name: str) -> str:
    """The leading parts that `canonical` removes, such as `model.language_model.`."""
    match = _PREFIXES.match(_WRAPPERS.sub("", name))
    return match[0] if match else ""


def mtp_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """What begins the canonical names of MTP tensors: `mtp.`, or a layer that has an MTP input projection."""
    matches = (re.match(r"(layers\.\d+\.)eh_proj\.", canonical(name)) for name in names if "eh_proj" in name)
    return ("mtp.", *{match[1] for match in matches if match})


def mtp_names(names: Collection[str]) -> set[str]:
    """Those of the stored names that belong to MTP layers."""
    prefixes = mtp_prefixes(names)
    return {name for name in names if canonical(name).startswith(prefixes)}


def spellings(name: str) -> list[str]:
    """The names that a producer's config may use for a module."""
    short = canonical(name)
    prefixes = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")
    return list(dict.fromkeys([name, *(prefix + short for prefix in prefixes)]))


def lineage(name: str) -> list[str]:
    """A canonical name and its parents, nearest first, down to the whole model's, which is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def expression(pattern: str) -> re.Pattern[str]:
    """Compile a pattern for module names that a producer's config holds. Raises `Error` if it is invalid."""
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise Error(
            f"The config's pattern '{pattern:.200}' is not a regular expression: {error}. Correct it."
        ) from error
