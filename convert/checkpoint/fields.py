"""The kinds of value that a checkpoint's JSON files hold, with their limits."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gguf_tools.common.limits import MAX_DIMENSION, MAX_LAYERS

Size = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]
Count = Annotated[int, Field(ge=0, le=MAX_DIMENSION)]
Layers = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
Length = Annotated[int, Field(ge=1, lt=1 << 32)]
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]
Flag = Annotated[bool, BeforeValidator(lambda value: False if value is None else value)]
