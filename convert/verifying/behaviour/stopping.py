"""See that a turn stops.

A whole answer may take thousands of tokens, so the model is given a question and all of its answer. Where the source
then ends the turn, the runtime has to, within a few tokens. A prompt that is not the source's must also let the model
end an answer of its own, if the source's prompt gets a short one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import Keys, TokenType

from gguf_tools.common.errors import some
from gguf_tools.container.values import value_at

from ...templates.chat_template import has_chat_template
from ...tokenizer import codes
from ..reference import SourceReference
from ..vocabulary import STOP_KEYS
from .chats import Prompts
from .inputs import AnsweredTurn, turns_of
from .pieces import Pieces
from .prompts import UNMATCHED, known_causes, prompt_beside_source
from .server import Refused
from .session import Differs, NotShown, Session

_LIKELY = 0.5  # from here on, greedy sampling is sure to end the turn
_MOST_TOKENS = 24  # a coarse file may add a sentence
_SHORT_ANSWER, _ENDLESS_ANSWER = 48, 192  # tokens
_SET_EOT = "Name the token that ends a turn, with gguf-edit --special-token eot TEXT."


@dataclass(frozen=True)
class Stopping:
    """Where the source stops."""

    stops: list[int]
    closers: list[int]  # special tokens that the template writes after an answer, whether or not they are stops
    turns: list[AnsweredTurn]  # those that the source ends
    question: AnsweredTurn | None  # any one, if there is a template
    prompts: Prompts | None
    pieces: Pieces
    bos: str

    def check(self, session: Session) -> None:
        """A real turn shows a bad template too. Forcing each stop token also works on a model that writes none."""
        has_seen_a_stop = bool(self.turns) and self._ends_turns(session)
        try:
            ignored = [token for token in self.stops if not session.stops_at(token)]
        except NotShown as reason:
            if has_seen_a_stop:
                return
            raise NotShown(f"{self._why_unseen()} {reason}") from None
        if ignored:
            text = f"Generation goes on after {self._named(ignored)}, where the source's stops. {_SET_EOT}"
            raise Differs(text, (codes.STOP_TOKENS, *STOP_KEYS))
        if not has_seen_a_stop and (not self.stops or (self.question and self._prompt(session, self.question)[1])):
            raise NotShown(self._why_unseen())

    def _ends_turns(self, session: Session) -> bool:
        """False if the weights alone keep it from stopping, which is for the limit on probabilities to judge."""
        endless, has_stopped = [], False
        for turn in self.turns:
            prompt, is_another = self._prompt(session, turn)
            found = session.continuation(
                prompt + turn.said if is_another else turn.text.removeprefix(self.bos), _MOST_TOKENS
            )
            ends = self.stops if found.has_stopped else [*self.stops, *self.closers]
            if passed := [token for token in ends if (text := self.pieces.text([token])) and text in found.text]:
                text = f"The model ends its turn with {self._named(passed[:1])}, and generation goes on. {_SET_EOT}"
                raise Differs(text, (codes.STOP_TOKENS,))
            has_stopped |= found.has_stopped
            if is_another and found.has_stopped and self._answers_briefly(session, turn):
                found = session.continuation(prompt, _ENDLESS_ANSWER)
            if is_another and not found.has_stopped:
                endless.append(found.text)
        if 2 * len(endless) >= len(self.turns):
            text = (
                f"With this prompt, {len(endless)} of {len(self.turns)} turns that the source ends go on, as with "
                f"{endless[0][:60]!r}. Check the chat template."
            )
            raise Differs(text, [UNMATCHED] if known_causes(session, "stop") else [])
        return has_stopped

    def _answers_briefly(self, session: Session, turn: AnsweredTurn) -> bool:
        assert self.prompts
        return session.continuation(self.prompts.text(turn.case).removeprefix(self.bos), _SHORT_ANSWER).has_stopped

    def _prompt(self, session: Session, turn: AnsweredTurn) -> tuple[str, bool]:
        """The runtime's prompt, and whether that is not the source's."""
        assert self.prompts
        try:
            found, difference = prompt_beside_source(session, self.prompts, turn.case, self.bos)
        except Refused:
            raise NotShown("The runtime makes no prompt of a chat.") from None
        return found, bool(difference)

    def _why_unseen(self) -> str:
        if self.turns:
            return "The file goes on where the source stops, but with the right prompt and past no stop token."
        return "The source itself does not end a short answer." if self.question else "The source has no chat template."

    def _named(self, tokens: Sequence[int]) -> str:
        return some(f"{self.pieces.text([token]):.80}" or str(token) for token in tokens)


def stopping_of(reference: SourceReference, loaded_stops: Collection[int], pieces: Pieces, bos: str) -> Stopping:
    """`loaded_stops` are llama.cpp's for the source, which count if that is a GGUF file."""
    original = reference.original.metadata
    kinds = value_at(original, Keys.Tokenizer.TOKEN_TYPE) or []
    stated = {*reference.stop_tokens, value_at(original, Keys.Tokenizer.EOS_ID)} if reference.model else loaded_stops
    stops = [token for token, kind in enumerate(kinds) if token in stated and kind != TokenType.UNUSED]
    turns = [turn for turn in turns_of(original) if turn.text in reference.further]
    closing = turns[0].closing.lstrip() if turns else ""
    special = (token for token, kind in enumerate(kinds) if kind in (TokenType.CONTROL, TokenType.USER_DEFINED))
    closers = [it for it in special if (text := pieces.text([it]).strip()) and closing.startswith(text)]
    ends = sorted({*stops, *closers})
    ended = [turn for turn in turns if np.exp(reference.further[turn.text].output[ends]).sum() >= _LIKELY]
    prompts = Prompts(original) if has_chat_template(original) else None
    return Stopping(stops, closers, ended, next(iter(turns), None), prompts, pieces, bos)
