"""The linear layers that a sentence-transformers model applies to its pooled embedding."""

from gguf_tools.common.errors import Error, raise_all
from gguf_tools.storage.documents import Document, validated

from ...checkpoint.fields import Size
from ...checkpoint.inventory import read_weight_file
from ...formats.base import Format
from ..builder import Model, Role
from ..weights import Weights
from .pooling import Module, cannot_run, module_settings, modules_of

# llama.cpp's names for the first module and the second.
DENSE_NAMES = ("dense_2", "dense_3")
# These architectures take two modules with no bias, which must lead back to the hidden size.
_TAKE_TWO = ("gemma-embedding", "gemma3")
# These take one, of any size, with or without a bias.
_TAKE_ONE = ("qwen3", "lfm2", "lfm2moe")


class _Dense(Document):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False

    @property
    def is_linear(self) -> bool:
        return self.activation_function.endswith(".Identity") and not self.use_residual


def add_dense_modules(model: Model, *, wanted: bool) -> None:
    """Map the Dense modules of modules.json if they are `wanted`, and else warn that they are left out.

    Raises `Error` if llama.cpp cannot run them.
    """
    steps = modules_of(model.folder)
    modules = [module for module in steps if module.kind == "Dense"]
    if not modules:
        return
    if model.architecture not in _TAKE_TWO + _TAKE_ONE:
        raise cannot_run(modules[0])
    if not wanted:
        model.warnings.append(
            "The Dense modules of modules.json are left out, so the embeddings are not those of sentence-transformers. "
            "Add --sentence-transformers-dense-modules to keep them."
        )
        return

    layers = [validated(_Dense, module_settings(model.folder, each), f"{each.path}/config.json") for each in modules]
    kinds = [module.kind for module in steps]
    follows_normalize = "Normalize" in kinds and "Dense" in kinds[kinds.index("Normalize") :]
    _require(model, not follows_normalize, "come after a Normalize module")
    _require(model, all(layer.is_linear for layer in layers), "have an activation or a residual")
    _set_sizes(model, layers)
    if model.weights is not None:
        for name, module, layer in zip(DENSE_NAMES, modules, layers, strict=False):
            _add_weights(model, name, module, layer)


def _require(model: Model, condition: bool, fault: str) -> None:
    if not condition:
        raise Error(
            f"The Dense modules {fault}, which llama.cpp's {model.architecture} architecture cannot run. "
            "Leave out --sentence-transformers-dense-modules, and apply them to the embeddings yourself."
        )


def _set_sizes(model: Model, layers: list[_Dense]) -> None:
    hidden = model.keys[f"{model.architecture}.embedding_length"].decode()
    sizes = [hidden, *(layer.out_features for layer in layers)]
    _require(model, [layer.in_features for layer in layers] == sizes[:-1], "have sizes that do not follow on")
    if model.architecture in _TAKE_ONE:
        _require(model, len(layers) == 1, "are more than one")
        model.set({"embedding_length_out": sizes[-1]})
        return
    _require(model, len(layers) <= len(DENSE_NAMES), "are more than two")
    _require(model, sizes[-1] == hidden, "end in another size than hidden_size")
    _require(model, not any(layer.bias for layer in layers), "have a bias")
    for name, layer in zip(DENSE_NAMES, layers, strict=False):
        model.set({f"{name}_feat_in": layer.in_features, f"{name}_feat_out": layer.out_features})


def _add_weights(model: Model, name: str, module: Module, layer: _Dense) -> None:
    folder = model.folder
    files = [f"{module.path}/model.safetensors", f"{module.path}/pytorch_model.bin"]
    file = next(filter(folder.has, files), None)
    if file is None:
        raise Error(f"{folder.label} has no {files[0]}. Download the whole model.")
    weights = Weights(file, read_weight_file(folder, file), Format({}, {}))
    shape = (layer.out_features, layer.in_features)
    model.root.put(f"{name}.weight", weights.take("linear.weight", shape), Role.MATMUL)
    if layer.bias:
        model.root.put(f"{name}.bias", weights.take("linear.bias", shape[:1]))
    raise_all(file, weights.all_problems())
