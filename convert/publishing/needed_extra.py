"""Find which of this package's extras a recipe needs, with none of them installed."""

import contextlib
from collections.abc import Sequence

from gguf_tools.common.errors import Error
from gguf_tools.options.declaration import naming

from ..checkpoint.folder import Folder
from ..checkpoint.inventory import weight_file_names
from ..mapping.blocks.pooling import modules_of
from .inputs import pin
from .parsing import files_of
from .recipe import ModelRecipe
from .release_file import ReleaseFile


def needed_extra(models: Sequence[ModelRecipe], *, verify: bool | None = None) -> str | None:
    """The least extra that serves every model: `verify`, `torch` or none. No weight is downloaded.

    `verify` overrules the recipe on that extra. Raises `Error` for a bad recipe, or one that cannot go without it.
    """
    files = []
    for model in models:
        with naming(f"{model.path}: {model.entry.name}"):
            files.append(files_of(model))
            if verify is False and model.must_verify and model.entry.verify != "none":
                raise Error('It is to be verified. Leave out the input verify, or set verify = "none" in the recipe.')
    if verify or (verify is None and any(model.entry.verify != "none" for model in models)):
        return "verify"
    return "torch" if any(map(_runs_the_model, models, files)) or any(map(_reads_pickles, models)) else None


def _runs_the_model(model: ModelRecipe, files: Sequence[ReleaseFile]) -> bool:
    """A transform alone does not. For a layer map, a GGUF source is rebuilt as transformers' model."""
    return any(
        file.calibration.calibrate
        or file.uses_matrix
        or file.types.runs_the_model
        or (file.types.quantized_layers and model.is_of_gguf)
        for file in files
    )


def _reads_pickles(model: ModelRecipe) -> bool:
    with contextlib.suppress(Error):  # the release reports a source that does not open, and the other models go on
        return any(map(_has_pickled_weights, pin(model, remote=False).folders))
    return False


def _has_pickled_weights(folder: Folder) -> bool:
    """Whether its model, its adapter or a Dense module has no safetensors to be read in their place."""
    modules = [module for module in modules_of(folder) if module.kind == "Dense"]
    dense = [(f"{module.path}/pytorch_model.bin", f"{module.path}/model.safetensors") for module in modules]
    pairs = [("adapter_model.bin", "adapter_model.safetensors"), *dense]
    if any(folder.has(pickled) and not folder.has(safe) for pickled, safe in pairs):
        return True
    with contextlib.suppress(Error):  # an adapter's folder holds no model
        return not all(name.endswith(".safetensors") for name in weight_file_names(folder))
    return False
