"""The keys that hold a model's chat templates."""

import re
from collections.abc import Mapping

from ..container.values import Kind, Metadata, array, natural

TEMPLATE_KEY = "tokenizer.chat_template"
_NAMES_KEY = "tokenizer.chat_templates"


def is_template_key(key: str) -> bool:
    """Whether it holds the default template, a named one, or the list of names."""
    return key.startswith(TEMPLATE_KEY)


def template_keys(templates: Mapping[str, str]) -> Metadata:
    """The keys for these templates, which go by name. The one called `default` is the one that runtimes use."""
    keys: Metadata = {TEMPLATE_KEY: natural(templates["default"])} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != "default"}
    keys |= {f"{TEMPLATE_KEY}.{name}": natural(text) for name, text in named.items()}
    if named:
        keys[_NAMES_KEY] = array(Kind.STRING, list(named))
    return keys
