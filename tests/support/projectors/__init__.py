"""The rows that drive the tests of projectors: one module here for each file of convert/projectors."""

import importlib
import pkgutil
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import pytest

from ._row import build_row

MODULES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules([Path(__file__).parent])
    if not module.name.startswith("_")
}
# A name's first word is the model type.
ROWS = {name: row for module in MODULES.values() for name, row in module.ROWS.items()}


def sample(*names, among=ROWS):
    """Parameters for every row. `make test` runs those named here, and `make sweep` the others."""
    return [pytest.param(name, marks=() if name in names else pytest.mark.sweep) for name in among]


@cache
def _built(name, root):
    return build_row(Path(mkdtemp(dir=root)) / "model", name.split()[0], ROWS[name])


def build(name, tmp_path):
    """A copy of the row's tiny model."""
    return shutil.copytree(_built(name, tmp_path.parent), tmp_path / "model")
