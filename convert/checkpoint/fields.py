"""The kinds of value that a checkpoint's JSON files hold, with their limits."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gguf_tools.common.limits import MAX_DIMENSION, MAX_LAYERS

Size = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]  # a dimension of a tensor
Count = Annotated[int, Field(ge=0, le=MAX_DIMENSION)]  # like a size, but it may be zero
Layers = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
Length = Annotated[int, Field(ge=1, lt=1 << 32)]  # in tokens
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]  # well within the range of float32
Flag = Annotated[bool, BeforeValidator(lambda value: False if value is None else value)]  # null means false
