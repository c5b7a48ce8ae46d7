"""The rows that drive all tests over families: one module here for each file of convert/architectures."""

import importlib
import pkgutil
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
import transformers

from .. import judge, tiny
from ._settings import *  # noqa: F403 (tests take the shared settings from this package)

MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules([Path(__file__).parent])
    if not module.name.startswith("_")
}
# A name's first word is the model type.
ROWS = {name: row for module in MODULES.values() for name, row in module.ROWS.items()}
FAMILIES = {name: row.settings for name, row in ROWS.items()}


def sample(*names):
    """Parameters for every family. `make test` runs those that are named here, and `make sweep` the others."""
    assert ROWS.keys() >= set(names)
    return [pytest.param(name, marks=() if name in names else pytest.mark.sweep) for name in ROWS]


def is_encoder(name):
    """Whether the family gives states, not logits."""
    return ROWS[name].is_encoder


@cache
def _built(name, root):
    folder = Path(mkdtemp(dir=root)) / "model"
    settings = dict(FAMILIES[name])
    if is_encoder(name):
        settings |= {"auto": transformers.AutoModel, "num_key_value_heads": None}
    return tiny.build(folder, name.split()[0], **settings)


def build(name, tmp_path):
    """A copy of the family's tiny model."""
    return shutil.copytree(_built(name, tmp_path.parent), tmp_path / "model")


def expected(name, folder):
    """What transformers computes: logits, or an encoder's last states."""
    if not is_encoder(name):
        return tiny.logits(folder)
    model = transformers.AutoModel.from_pretrained(folder, use_kernels=False)
    with torch.no_grad():
        return model(torch.tensor([tiny.TOKENS])).last_hidden_state[0].numpy()


def found(name, path):
    """What llama.cpp computes from a GGUF file, to compare with `expected`."""
    return judge.states(path, tiny.TOKENS) if is_encoder(name) else judge.logits(path, tiny.TOKENS)


def add_mtp(name, folder):
    """Add the MTP layer of the family's row to its tiny model."""
    mtp = ROWS[name].mtp

    def add(tensors):
        for old, new in mtp.copies.items():
            tensors |= {key.replace(old, new): tensor / 2 for key, tensor in tensors.items() if key.startswith(old)}
        tensors |= {f"{mtp.prefix}{module}.weight": torch.randn(shape) for module, shape in mtp.shapes.items()}

    tiny.edit_tensors(folder, add)
