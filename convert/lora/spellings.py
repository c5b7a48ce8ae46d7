"""PEFT names a weight as transformers does once the model is loaded. A checkpoint may store it under another name."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

# Each is a regular expression for part of transformers' name, and what a checkpoint may have in its place.
Renames: TypeAlias = Sequence[tuple[str, str]]
# The end of a weight's name, and the ends of the stored weights whose rows, one after another, make it up.
Joined: TypeAlias = Mapping[str, tuple[str, ...]]

_IN_MANY_FAMILIES = (
    (r"\.mlp\.", ".block_sparse_moe."),
    (r"(\.router|\.gate)\.weight$", r"\1.layer.weight"),
    (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
    (r"\.experts\.down_proj$", ".output_linear.weight"),
)


def stored_spellings(name: str, renames: Renames) -> list[str]:
    """The canonical names that a checkpoint may have for a parameter, given its family's renames. Its own is first."""
    spellings = [name]
    for pattern, published in (*renames, *_IN_MANY_FAMILIES):
        spellings += [re.sub(pattern, published, spelling) for spelling in spellings if re.search(pattern, spelling)]
    return spellings


def stored_modules(module: str, renames: Renames, joined: Joined) -> list[list[str]]:
    """Each set of modules that a checkpoint may have for one of transformers', likeliest first."""
    layouts = []
    for spelling in stored_spellings(f"{module}.weight", renames):
        layouts.append([spelling])
        for ending, endings in joined.items():
            if spelling.endswith(ending):
                layouts.append([spelling.removesuffix(ending) + each for each in endings])
    return [[weight.removesuffix(".weight") for weight in layout] for layout in layouts]
