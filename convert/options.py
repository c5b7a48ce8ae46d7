"""The options of a conversion."""

from gguf_tools.options import PathLike, Progress, WriteOptions


class ConvertOptions(WriteOptions, total=False):
    """Each is the flag of that name. `layer_progress` is called with the layers calibrated and their number."""

    revision: str | None
    base: PathLike | None
    remote: bool
    requantize: bool
    fp8_as_q8: bool
    model_name: str | None
    metadata: PathLike | None
    vocab_only: bool
    pre_tokenizer: str | None
    drop_extra_tokens: bool
    calibrate: PathLike | None
    target_size: int | str | None
    target_bpw: float | None
    chunks: int | None
    context: int | None
    device: str
    layer_progress: Progress | None
