"""Show a runtime an image, and compare what the model then predicts.

The reference is our own llama.cpp with the same two files, each of which gguf-verify compares with the source.
"""

import io
import itertools
import logging
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from gguf import Keys

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.container.parts import GgufModel
from gguf_tools.runtimes.architectures import architecture_of
from gguf_tools.runtimes.projectors import StoredTower

from ...child_process import RuntimeFailure, in_child
from ...templates.chat_template import has_chat_template
from ...text.chunks import bos_of, context_length
from .. import llama, mtmd, samples
from ..limit import usual_limit
from ..vocabulary import text_of
from .chats import Prompts, asking
from .pieces import Pieces
from .probabilities import least_divergence
from .server import one_line
from .session import Differs, NotShown, Session

logger = logging.getLogger(__name__)

IMAGE_CONTEXT = 8192  # tokens
_PATCHES = (45.7, 11.3)  # it must be resized, and being wide it makes few tiles
_MARKER = "<the image>"
_QUESTION = "What is in this image?"
_WORDS = ("The image shows", " a", " pattern", " of", " red", " and", " green", " waves")


@dataclass(frozen=True)
class ImageTrial:
    """One image for a projector and a text model. The reference is computed when it is first needed."""

    projector: GgufModel
    tower: StoredTower
    model: GgufModel
    pieces: Pieces
    threads: int

    def check(self, session: Session) -> None:
        """Both run the same weights, so only rounding may part them."""
        from PIL import Image

        tokens, expected = self._reference
        Image.fromarray(self._pixels).save(png := io.BytesIO(), "PNG")
        prompts = [text.replace(_MARKER, session.image_marker) for text in self._prompts]
        first = session.predict(prompts[0], image=png.getvalue())
        if first.prompt_tokens != tokens:
            height, width, _ = self._pixels.shape
            raise Differs(
                f"A prompt with an image of {width} x {height} pixels has {first.prompt_tokens} tokens, where it has "
                f"{tokens} in the llama.cpp that verified the projector."
            )
        found = [first, *(session.predict(prompt, image=png.getvalue()) for prompt in prompts[1:])]
        mean = float(np.mean([least_divergence(*pair, self.pieces) for pair in zip(expected, found, strict=True)]))
        limit = max(usual_limit(each, 0) for each in (self.model, self.projector))
        logger.info("Its KL divergence after the image is %.3g, and the limit %.3g", mean, limit)
        if not mean <= limit:
            raise Differs(
                f"After an image, the next tokens' KL divergence from the llama.cpp that verified the projector is "
                f"{mean:.3g}, over the limit of {limit:.3g}."
            )

    @cached_property
    def _pixels(self) -> Bytes:
        return samples.image(*(round(count * samples.patch_size_of(self.tower)) for count in _PATCHES))

    @cached_property
    def _prompts(self) -> list[str]:
        """The question, with more and more of an answer."""
        metadata, question = self.model.metadata, _MARKER + _QUESTION
        prompt = Prompts(metadata).text(asking(question)) if has_chat_template(metadata) else ""
        if prompt.count(_MARKER) != 1:
            prompt = f"{question}\n"
        bos = text_of(metadata, Keys.Tokenizer.BOS_ID) if bos_of(metadata) else ""
        space = " " if prompt.endswith(":") else ""
        return [prompt.removeprefix(bos) + space + said for said in itertools.accumulate(_WORDS)]

    @cached_property
    def _reference(self) -> tuple[int, Floats]:
        metadata, paths = self.model.metadata, (self.projector.paths[0], self.model.paths[0])
        run = llama.Run(paths[1], [], False, self.threads, architecture_of(metadata).needs_flash_attention)
        parts = [prompt.split(_MARKER) for prompt in self._prompts]
        call = partial(mtmd.after_image, paths[0], run, self._pixels, parts[0][0], [after for _, after in parts])
        try:
            return in_child(
                partial(call, min(context_length(metadata), IMAGE_CONTEXT)), environment=mtmd.CLEARED_MEMORY
            )
        except RuntimeFailure as failure:
            raise NotShown(f"Our own llama.cpp gives nothing to compare with: {one_line(str(failure))}.") from failure
