"""Calls to libmtmd, which runs projectors. Make them through `in_child`, since it aborts on some bad files."""

import ctypes
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Metadata, natural

from . import llama
from .measures import log_softmax

# For Pixtral's breaks libmtmd multiplies unset memory by zero, which may give NaN. glibc then clears it first.
CLEARED_MEMORY = {"MALLOC_PERTURB_": "255"}
_FLASH_ATTENTION_OFF = 0  # with it, attention is computed in 16 bits
_STREAMING_PAD = b"[STREAMING_PAD]"  # the token that Voxtral Realtime writes while nothing is said
_END_OF_STREAM = -1
_BATCH = 2048  # an image whose tokens all see each other must fit in one


def embeddings(
    projector: Path, text_model: Path, media: list[Bytes | Floats], width: int | None = None, threads: int = 1
) -> list[Floats]:
    """A matrix of embeddings for each image (height x width x 3 bytes) or audio clip (float samples).

    Given the `width` of an embedding, only the text model's vocabulary is loaded, unless the projector needs more.
    Raises `ValueError` if a call fails.
    """
    import llama_cpp
    from llama_cpp import mtmd_cpp

    llama_cpp.llama_backend_init()
    loading = llama_cpp.llama_model_default_params()
    is_streamed = only_streams(read_gguf(projector).header.metadata)
    loading.vocab_only = width is not None and not is_streamed
    model = llama_cpp.llama_model_load_from_file(os.fsencode(text_model), loading)
    if not model:
        raise ValueError("the text model does not load")
    context = _open(projector, model, threads)
    try:
        if not context:
            raise ValueError("the projector does not load")
        if is_streamed:
            return [_stream(context, model, text_model, each) for each in media]
        return [_encode(context, each, width or llama_cpp.llama_model_n_embd_inp(model)) for each in media]
    finally:
        if context:
            mtmd_cpp.mtmd_free(context)
        llama_cpp.llama_model_free(model)


def after_image(
    projector: Path, run: llama.Run, image: Bytes, before: str, afters: list[str], most_tokens: int
) -> tuple[int, Floats]:
    """The log-probabilities after an image and each of the texts `afters`, of which each extends the one before.

    Also gives the number of tokens in the first prompt. Raises `ValueError` if a call fails.
    """
    import llama_cpp
    from llama_cpp import mtmd_cpp

    model = llama.load(run.path, n_ctx=most_tokens, n_ubatch=_BATCH, n_batch=_BATCH, **llama.settings_of(run))
    if not (context := _open(projector, model.model, run.threads)):
        raise ValueError("the projector does not load")
    chunks = _chunks(context, image, before, afters[0], add_special=True)
    texts = [model.tokenize(text.encode(), add_bos=False, special=True) for text in afters]
    count, position = mtmd_cpp.mtmd_helper_get_n_tokens(chunks), llama_cpp.llama_pos()
    if count + len(texts[-1]) - len(texts[0]) + 1 >= most_tokens:
        raise ValueError(f"the image's {count} tokens do not fit the context")
    if mtmd_cpp.mtmd_helper_eval_chunks(context, model.ctx, chunks, 0, 0, _BATCH, True, ctypes.pointer(position)):
        raise ValueError("the input cannot be encoded")
    rows = [llama.last_logits(model)]
    for earlier, tokens in itertools.pairwise(texts):
        model._batch.set_batch(tokens[len(earlier) :], position.value + len(earlier) - len(texts[0]), logits_all=False)
        model._ctx.decode(model._batch)
        rows.append(llama.last_logits(model))
    return count, log_softmax(np.concatenate(rows))


def _open(projector: Path, model: Any, threads: int) -> Any:
    from llama_cpp import mtmd_cpp

    settings = mtmd_cpp.mtmd_context_params_default()
    settings.use_gpu = settings.warmup = settings.print_timings = False
    settings.n_threads, settings.flash_attn_type = threads, _FLASH_ATTENTION_OFF
    return mtmd_cpp.mtmd_init_from_file(os.fsencode(projector), model, settings)


def _chunks(context: Any, medium: Bytes | Floats, before: str = "", after: str = "", *, add_special: bool) -> Any:
    """A prompt with this medium in it, cut into text and media."""
    from llama_cpp import mtmd_cpp

    text = before.encode() + mtmd_cpp.mtmd_default_marker() + after.encode()
    bitmap, chunks = _bitmap(medium), mtmd_cpp.mtmd_input_chunks_init()
    assert chunks
    prompt = mtmd_cpp.mtmd_input_text(text=text, text_len=len(text), add_special=add_special, parse_special=True)
    if mtmd_cpp.mtmd_tokenize(context, chunks, ctypes.pointer(prompt), (ctypes.c_void_p * 1)(bitmap), 1):
        raise ValueError("the input cannot be prepared")
    mtmd_cpp.mtmd_bitmap_free(bitmap)
    return chunks


def _encode(context: Any, medium: Bytes | Floats, width: int) -> Floats:
    """Join the embeddings of those chunks that are not text, of a prompt that is only this medium."""
    from llama_cpp import mtmd_cpp

    chunks, parts = _chunks(context, medium, add_special=False), []
    for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks)):
        chunk = mtmd_cpp.mtmd_input_chunks_get(chunks, index)
        assert chunk
        if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
            continue
        if mtmd_cpp.mtmd_encode_chunk(context, chunk):
            raise ValueError("the input cannot be encoded")
        shape = (mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk), width)
        parts.append(np.ctypeslib.as_array(mtmd_cpp.mtmd_get_output_embd(context), shape).copy())
    mtmd_cpp.mtmd_input_chunks_free(chunks)
    return np.concatenate(parts)


def only_streams(projector: Metadata) -> bool:
    """Whether this is Voxtral Realtime's projector, which takes no part in a prompt."""
    return projector.get("clip.projector_type") == natural("voxtral_rt")


def _stream(context: Any, model: Any, text_model: Path, samples: Bytes | Floats) -> Floats:
    """The embeddings of a clip and of the silence around it, less the tokens' embeddings that libmtmd adds to them."""
    import llama_cpp
    from llama_cpp import mtmd_cpp

    stream = mtmd_cpp.mtmd_audio_stream_init(context, mtmd_cpp.mtmd_audio_stream_params_default())
    if not stream:
        raise ValueError("the audio stream does not open")
    values: Any = np.ctypeslib.as_ctypes(samples.flatten())
    mtmd_cpp.mtmd_audio_stream_push(stream, values, len(samples))
    mtmd_cpp.mtmd_audio_stream_flush(stream, True)
    vocab, width = llama_cpp.llama_model_get_vocab(model), llama_cpp.llama_model_n_embd_inp(model)
    assert vocab
    padding = (llama_cpp.llama_token * 1)()
    llama_cpp.llama_tokenize(vocab, _STREAMING_PAD, len(_STREAMING_PAD), padding, 1, False, True)
    parts = []
    while (count := mtmd_cpp.mtmd_audio_stream_step(stream, padding[0])) > 0:
        parts.append(np.ctypeslib.as_array(mtmd_cpp.mtmd_audio_stream_get_output_embd(stream), (count, width)).copy())
    mtmd_cpp.mtmd_audio_stream_free(stream)
    if count != _END_OF_STREAM or not parts:
        raise ValueError("the input cannot be encoded")

    rows = np.concatenate(parts)
    first, later = _token_embeddings(text_model, [llama_cpp.llama_vocab_bos(vocab), padding[0]])
    rows[0] -= first
    rows[1:] -= later
    return rows


def _token_embeddings(text_model: Path, tokens: list[int]) -> Floats:
    import gguf  # each run of a projector starts a process, and few need this

    for tensor in gguf.GGUFReader(text_model).tensors:
        if tensor.name == "token_embd.weight":
            return np.asarray(gguf.dequantize(tensor.data[tokens], tensor.tensor_type), np.float32)
    raise ValueError("the text model's file has no token embeddings")


def _bitmap(medium: Bytes | Floats) -> Any:
    from llama_cpp import mtmd_cpp

    values: Any = np.ctypeslib.as_ctypes(medium.flatten())
    if medium.ndim == 1:
        return mtmd_cpp.mtmd_bitmap_init_from_audio(len(medium), values)
    height, width, _ = medium.shape
    return mtmd_cpp.mtmd_bitmap_init(width, height, values)
