"""A process in which transformers finds torchvision, which some of its image processors need.

PyPI's build does not fit our torch, so it is installed apart, and its compiled operators do not load. Image processors
use none of them, but importing it looks for two.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / ".cache/torchvision"


def call(function, *arguments):
    return _process().submit(function, *arguments).result()


@cache
def _process():
    assert _FOLDER.is_dir(), "torchvision is missing: run make .cache/torchvision"
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_torchvision)


def _import_torchvision():
    import torch

    sys.path.append(str(_FOLDER))
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision  # noqa: F401
