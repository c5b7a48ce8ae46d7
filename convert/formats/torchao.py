"""torchao, as transformers saves it. `checkpoint/torchao.py` has by then given the parts their usual names."""

from pydantic import AliasPath, Field

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import Document, parse_json, validated
from gguf_tools.tensors.operations import transpose
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Size
from ..checkpoint.raw import EXPONENTS, NUMPY_TYPES
from ..checkpoint.torchao import TorchaoCodes
from .base import Format
from .keys import keys
from .layouts.fp8 import fp8
from .layouts.mxfp4 import mxfp4
from .layouts.views import nvfp4_with_optional_scales, unswizzled, with_parts
from .module import StoredModule

_FP4, _FP8 = "float4_e2m1fn_x2", "float8_e4m3fn"


class _InputSettings(Document):
    element: str | None = Field(None, validation_alias=AliasPath("_data", "elem_dtype", "_data"))


class _Attributes(Document):
    """What the file's metadata says of one parameter."""

    kind: str = Field(validation_alias="_type")
    block: Size | list[Size] = Field(1, validation_alias=AliasPath("_data", "block_size"))
    element: str | None = Field(None, validation_alias=AliasPath("_data", "elem_dtype", "_data"))
    is_swizzled: bool | None = Field(None, validation_alias=AliasPath("_data", "is_swizzled_scales"))
    activations: _InputSettings | None = Field(None, validation_alias=AliasPath("_data", "act_quant_kwargs"))


class Torchao(Format):
    """NVFP4, MXFP4, MXFP8 and FP8. Each parameter has its own description, so the config's is not needed."""

    methods = ("torchao",)
    known_keys = keys(
        "quant_type quant_type_kwargs modules_to_not_convert include_input_output_embeddings untie_embedding_weights"
    )

    def decode(self, module: StoredModule) -> Source:
        """The module's weight, as the metadata describes it, or its floats if it was left as it is."""
        if module.has("_weight_qdata"):
            raise module.error("its file has lost the metadata in which torchao describes it")
        if not module.has("weight"):
            return module.floats()
        codes = module.part("weight", tuple(NUMPY_TYPES))
        if not isinstance(codes, TorchaoCodes):
            return module.floats()
        subject = f"torchao's description of {codes.name}"
        attributes = validated(_Attributes, parse_json(codes.attributes, subject), subject)
        is_fp8 = attributes.kind == "Float8Tensor" and codes.dtype == "F8_E4M3"
        stored = module.as_stored() if module.is_transposed else module
        if is_fp8 and attributes.block == list(stored.shape):
            return fp8(module, "weight_scale", None)
        source = _fp8_blocks(stored, attributes) if is_fp8 else _in_groups(stored, attributes)
        return transpose(source) if module.is_transposed else source  # torchao's groups follow the last stored axis


def _fp8_blocks(module: StoredModule, attributes: _Attributes) -> Source:
    if not isinstance(attributes.block, list) or len(attributes.block) < 2:
        raise module.error("its block_size does not give a size for each axis")
    *_, height, width = attributes.block
    is_whole = (height, width) == (module.outputs, module.inputs)
    return fp8(module, "weight_scale", None if is_whole else (height, width))


def _in_groups(module: StoredModule, attributes: _Attributes) -> Source:
    """NVFP4, MXFP4 or MXFP8. Raises `Error` for any other kind."""
    activations = attributes.activations
    scheme = (attributes.kind, attributes.element, attributes.block)
    if scheme == ("NVFP4Tensor", None, 16):
        scale = module.scale("weight_per_tensor_scale") if module.has("weight_per_tensor_scale") else None
        input_scale = module.activation_scale("weight_act_per_tensor_scale")
        layer = _with_plain_scales(module, attributes, ("F8_E4M3",), 16)
        return nvfp4_with_optional_scales(layer, scale, input_scale, a4=activations is not None)
    if scheme == ("MXTensor", _FP4, 32):
        a4 = activations is not None and activations.element == _FP4
        return mxfp4(_with_plain_scales(module, attributes, EXPONENTS, 32), "weight", a4=a4)
    if scheme == ("MXTensor", _FP8, 32):
        return fp8(_with_plain_scales(module, attributes, EXPONENTS, 32), "weight_scale", (1, 32))
    raise Error(
        f"{module.name}: torchao's {attributes.kind:.40} of {attributes.element or module.dtype('weight')!s:.40} in "
        f"blocks of {attributes.block!s:.40} is not supported, only NVFP4, MXFP4, MXFP8 and FP8 E4M3. Convert the "
        "model that it was quantized from."
    )


def _with_plain_scales(
    module: StoredModule, attributes: _Attributes, dtypes: tuple[str, ...], group: int
) -> StoredModule:
    if attributes.is_swizzled:
        scales = unswizzled(module, module.part("weight_scale", dtypes), group)
    else:
        scales = module.part("weight_scale", dtypes, (*module.shape[:-1], module.inputs // group))
    return with_parts(module, weight=module.part("weight", ("U8", "F8_E4M3")), weight_scale=scales)
