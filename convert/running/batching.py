"""Join chunks of text into batches that are large enough to keep a device busy, and small enough to fit."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import nn

from .streamed import StreamedModel

_BYTES_FOR_A_TOKEN = 256 << 10  # a few activations of the widest layers
_MOST_TOKENS = 8192
_USUAL_CONTEXT = 512  # beyond it, attention's scores take more memory than those
_BYTES_FOR_A_LOGIT = 8


def batched(chunks: Sequence[torch.Tensor], model: StreamedModel, *, with_logits: bool = False) -> list[torch.Tensor]:
    """The same chunks in the same order. Only neighbours of one length are joined, so there is no padding."""
    if any(isinstance(module, nn.Conv1d) for module in model.module.modules()):
        return list(chunks)  # transformers' recurrent layers take gigabytes for each chunk
    for_a_token = _BYTES_FOR_A_TOKEN
    if with_logits:
        for_a_token = max(for_a_token, _BYTES_FOR_A_LOGIT * model.parameters[model.head_name].shape[0])
    tokens = min(model.device.working_bytes // for_a_token, _MOST_TOKENS)
    batches: list[torch.Tensor] = []
    for length, alike in groupby(chunks, lambda chunk: chunk.shape[1]):
        count = max(tokens // length // max(length // _USUAL_CONTEXT, 1), 1)
        batches += torch.split(torch.cat(list(alike)), count)
    return batches
