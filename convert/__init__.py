"""Convert Hugging Face checkpoints to GGUF. The names in `__all__` are the public API; every module is private."""

from typing import TYPE_CHECKING

from gguf_tools.errors import Error
from gguf_tools.lazy import lazy_names

__all__ = ["Error", "Report", "convert", "supported_models"]

if TYPE_CHECKING:
    from gguf_tools.report import Report

    from .architectures import supported_models
    from .conversion import convert
else:
    __getattr__ = lazy_names(
        __name__, Report="gguf_tools.report", convert=".conversion", supported_models=".architectures"
    )
