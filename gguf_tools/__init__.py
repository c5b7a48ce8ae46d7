"""Requantize and check GGUF files. The names in `__all__` are the public API; every module is private."""

from typing import TYPE_CHECKING

from .errors import Error
from .lazy import lazy_names

__all__ = ["CheckReport", "Error", "Report", "TensorReport", "check", "requantize"]

if TYPE_CHECKING:
    from .checking.check import check
    from .checking.report import CheckReport
    from .report import Report, TensorReport
    from .requant import requantize
else:
    __getattr__ = lazy_names(
        __name__,
        Report=".report",
        TensorReport=".report",
        requantize=".requant",
        check=".checking.check",
        CheckReport=".checking.report",
    )
