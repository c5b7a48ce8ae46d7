"""Tiny models and importance matrices with the outliers that transforms are for."""

import numpy as np
import torch

from gguf_tools.container.parts import read_model
from gguf_tools.runtimes.transform_record import read_record
from tests.support import ggufs, tiny


def record_of(path):
    return read_record(read_model(path).metadata)


def uneven_importance(model, path):
    """A made-up matrix for the GGUF file `model`, whose columns differ enough to meet every bound of the scales."""
    random = np.random.default_rng(0)
    shapes = {name: it.shape for name, it in read_model(model).tensors.items() if 2 <= len(it.shape) <= 3}
    sums = {name: np.exp2(random.normal(0, 8, (*shape[:-2], shape[-1]))) for name, shape in shapes.items()}
    tensors = {f"{name}.in_sum2": np.atleast_2d(it).astype(np.float32) for name, it in sums.items() if "blk." in name}
    return ggufs.write(path, tensors)


def with_outliers(folder, **settings):
    """A Llama that K types fit. As in a trained one, some channels after each norm are far larger than the rest."""
    tiny.build(folder, hidden_size=256, intermediate_size=256, **settings)
    generator = torch.Generator().manual_seed(0)

    def spread(tensors):
        for name in sorted(name for name in tensors if "layernorm" in name):
            gains = torch.exp2(1.5 * torch.randn(256, generator=generator))
            tensors[name] *= gains / gains.square().mean().sqrt()

    tiny.edit_tensors(folder, spread)
    return folder
