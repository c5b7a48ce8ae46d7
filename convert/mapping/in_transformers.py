"""How a family's checkpoint becomes transformers' model, for the layer runner. Nothing here imports transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


def _unchanged(settings: dict[str, Any]) -> dict[str, Any]:
    return settings


def _as_they_are(logits: Any, _config: Any) -> Any:
    return logits


def _none(_config: Any) -> Mapping[str, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class InTransformers:
    """Where transformers' model departs from the usual. Names are canonical: see `checkpoint.names`."""

    exists: bool = True  # if not, only the checkpoint's own code runs the model, and we never run that
    # Why the layer runner cannot run it, if it cannot. It completes the words "The model".
    obstacle: str | None = None
    model_type: str | None = None  # if it is not the family's
    # The class of the layer stack, for a text model that has no class with a head. A plain head is put on it.
    stack_class: str | None = None
    # With a `stack_class`: its modules that text never passes, and what the class around it would do. The functions
    # take transformers' config. One gives a batch of one for the stack's `forward`, and the other changes the logits.
    unused_modules: tuple[str, ...] = ()
    stack_inputs: Callable[[Any], Mapping[str, Any]] = _none
    finish_logits: Callable[[Any, Any], Any] = _as_they_are
    # From the text model's part of config.json to the settings of transformers' config.
    adapt_config: Callable[[dict[str, Any]], dict[str, Any]] = _unchanged
    # A regular expression for part of a parameter's name, and what the checkpoint may have in its place.
    renames: tuple[tuple[str, str], ...] = ()
    # The last names of buffers that are in the model's state, and that it computes from its config.
    computed: tuple[str, ...] = ()
    # The module that holds Q, K and V one after another, where transformers has the three of `self_attn`.
    fused_qkv: str | None = None
    # The end of a parameter's name, and the ends of the stored weights whose rows, one after another, make it up.
    joined: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether it holds a weight with its outputs first even where the checkpoint has the inputs first.
    transposes_on_load: bool = False
    # As `joined`, for stacks of experts, whose rows follow one another within each expert.
    joined_by_expert: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    is_encoder_decoder: bool = False
