"""Run many sequences through a streamed model together, one token at a time, with transformers' cache."""

import contextlib
import inspect
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import Cache

from gguf_tools.common.errors import Error
from gguf_tools.storage.scratch import Scratch

from .spilling import SpillingLayers
from .streamed import StreamedModel

_CACHE_IN_MEMORY = 2 << 30  # bytes, unless the device says how many it has free

Step = Callable[[torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def stepping(model: StreamedModel, first_token: int, rows: int, steps: int) -> Iterator[Step]:
    """Start `rows` sequences with one token, and give a function from each row's next token to the logits after it.

    It may be called `steps` times, and each call reads the model, unless that fits in memory. The rows are always of
    one length, so there is no padding, which recurrent layers could not skip. Raises `Error` if transformers cannot run
    the model so.
    """
    place, free = model.device.place, model.device.free_bytes()
    budget = _CACHE_IN_MEMORY if free is None else free // 2
    with model.streaming(), torch.no_grad(), model.mode.applying(None), contextlib.ExitStack() as cleanup:
        model.loader.weights.keep_on_host(True)
        cleanup.callback(model.loader.weights.keep_on_host, False)
        scratch = cleanup.enter_context(Scratch(Path(tempfile.gettempdir())))
        cache = _cache_after(first_token, model)
        layers = cache.layers = SpillingLayers(cache.layers, rows, steps + 1, budget, scratch, place)
        for layer in model.layers:
            cleanup.enter_context(layer.register_forward_hook(lambda *_: layers.put_away()))
        positions = itertools.count(1)
        yield lambda tokens: _logits(model.module, tokens[:, None].to(place), next(positions), cache)


def _cache_after(token: int, model: StreamedModel) -> Any:
    """The cache that the model makes for itself.

    This is one row, since recurrent layers pad their first input to a block of many tokens: gigabytes for all rows.
    """
    given: list[Any] = []

    def note(_layer: Any, arguments: Any, options: Any) -> None:
        given.extend((*arguments, *options.values()))

    with model.layers[0].register_forward_pre_hook(note, with_kwargs=True):
        _logits(model.module, torch.tensor([[token]], device=model.device.place), 0, None)
    caches = [each for each in given if isinstance(each, Cache)]
    if not caches:
        raise Error("transformers keeps no cache for this model, so it cannot generate text. Give a text file.")
    return caches[0]


def _logits(model: Any, tokens: torch.Tensor, position: int, cache: Any) -> torch.Tensor:
    inputs = {"input_ids": tokens}
    if "position_ids" in inspect.signature(model.forward).parameters:  # Bamba's and MiniMax's caches do not tell it
        inputs["position_ids"] = torch.full_like(tokens, position)
    try:
        logits: torch.Tensor = model(**inputs, cache=cache, use_cache=True).logits[:, -1]
    except (Error, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")[:200] or repr(error)
        raise Error(f"transformers cannot generate text with this model: {cause}. Give a text file.") from error
    return logits
