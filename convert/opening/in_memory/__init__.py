"""A transformers or PEFT model in memory, seen as the folder that saving it would give. This file needs no torch."""

import os
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class LoadedModel(Protocol):
    """A model of transformers or PEFT, bare or in a wrapper such as `torch.compile`'s or DistributedDataParallel."""

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """Its modules, as for any `torch.nn.Module`."""
        ...


@runtime_checkable
class LoadedTokenizer(Protocol):
    """A tokenizer or a processor of transformers."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], /) -> object:
        """Write its files."""
        ...
