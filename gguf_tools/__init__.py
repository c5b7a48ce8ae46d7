"""Requantize GGUF files. The names in `__all__` are the public API; every module is private."""

import importlib
from typing import TYPE_CHECKING

from .errors import Error

__all__ = ["Error", "Report", "TensorReport", "requantize"]

if TYPE_CHECKING:
    from .report import Report, TensorReport
    from .requant import requantize
else:
    _MODULES = {"Report": ".report", "TensorReport": ".report", "requantize": ".requant"}

    def __getattr__(name: str) -> object:
        # On first use, so that `--help` does not wait for numpy and pydantic.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
