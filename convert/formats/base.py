"""What every source format provides."""

from collections.abc import Collection
from typing import Any, ClassVar

from gguf_tools.tensors.sources import Source

from .module import Module


class Format:
    """Plain floats. A quantized format subclasses this, in a file of its own in this folder."""

    methods: ClassVar[tuple[str, ...]] = ()  # its values of `quant_method`
    side_files: ClassVar[tuple[str, ...]] = ()  # files that may hold its config, beside config.json

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        self.warnings: list[str] = []

    def decode(self, module: Module) -> Source:
        return module.floats()

    def problems(self, modules: Collection[str]) -> list[str]:
        """What is wrong with the config, given the canonical name of every module, once all weights are decoded."""
        return []
