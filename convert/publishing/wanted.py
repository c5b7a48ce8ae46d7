"""The files that a recipe's entry asks for: the text model in each type, and its side files."""

from dataclasses import dataclass

from .manifest import Role
from .recipe import AdapterEntry, Entry


@dataclass(frozen=True)
class Group:
    """The files that one conversion writes, which differ only in their type."""

    role: Role
    types: tuple[str, ...]
    stem: str  # what a file's name has before its type
    adapter: AdapterEntry | None = None

    def key(self, kind: str) -> str:
        """What the manifest and the report call the file of one type, such as `q8_0` or `mmproj:f16`."""
        if self.adapter:
            return f"lora:{self.adapter.name}:{kind}"
        return kind if self.role == "model" else f"{self.role}:{kind}"


def groups_of(entry: Entry) -> list[Group]:
    """The text model first. The names are those by which `llama-cli -hf` tells a model from its side files."""
    groups = [
        Group("model", tuple(entry.types), f"{entry.name}-"),
        Group("mmproj", tuple(entry.mmproj), f"mmproj-{entry.name}-"),
        Group("mtp", tuple(entry.mtp), f"mtp-{entry.name}-"),
    ]
    # llama-cli knows no adapters. It would take one for the model if a `-` came before the type, or if it sorted first.
    groups += [Group("lora", tuple(each.types), f"{entry.name}-lora-{each.name}_", each) for each in entry.adapter]
    return [group for group in groups if group.types]
