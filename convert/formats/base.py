"""What every source format provides."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import RawTensor
from .keys import check_keys
from .module import StoredModule

# By `quant_method`. A subclass of `Format` is entered when it is defined.
FORMATS: dict[str, type["Format"]] = {}
SIDE_FILE_MARK = "quant"  # is in the name of every side file, so that plain floats need import no format


class Format:
    """Plain floats. A quantized format subclasses this, in a file of its own in this folder."""

    methods: ClassVar[tuple[str, ...]] = ()  # its values of `quant_method`
    side_files: ClassVar[tuple[str, ...]] = ()  # files that may hold its config, beside config.json
    known_keys: ClassVar[frozenset[str]] = frozenset()  # those of its config that are read, or known to be harmless

    def __init_subclass__(cls) -> None:
        """Register the subclass under its own methods. Raises `ValueError` if another format has one of them."""
        assert all(SIDE_FILE_MARK in name for name in cls.side_files)
        methods = vars(cls).get("methods", ())
        for method in methods:
            if method in FORMATS:
                raise ValueError(
                    f"{cls.__name__} registers the quant_method '{method}', which {FORMATS[method].__name__} has."
                )
        FORMATS.update(dict.fromkeys(methods, cls))

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        """Take config.json's `quantization_config` and the content of a side file; either may be empty.

        Raises `Error` if either has a setting that changes the computation in a way that no GGUF file can.
        """
        self.warnings = check_keys((config, side_config), self.known_keys | {"quant_method"})

    def arranged(self, tensors: Iterable[RawTensor]) -> Iterable[RawTensor]:
        """The checkpoint's tensors, with any that only this producer names or stacks so put into the usual form."""
        return tensors

    def decode(self, module: StoredModule) -> Source:
        """The module's weight as a lazy source. Raises `Error` if its tensors contradict the config."""
        return module.floats()

    def problems(self, modules: Collection[str]) -> list[str]:
        """What is wrong with the config, given the canonical name of every module, once all weights are decoded."""
        return []
