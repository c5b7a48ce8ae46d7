"""Render marked chats, and find their values in the prompts."""

from dataclasses import dataclass
from datetime import datetime

from .chats import Chat, Context, marked_chat
from .pieces import PromptPiece, Unreadable, pieces_of
from .scopes import GoScope, scope_of
from .source import SourceTemplate

LEARNING_DATE = datetime(2087, 11, 23, 13, 47, 58)  # no template holds it


@dataclass
class Reader:
    """A source, and how the Go template is to treat a system message that is not the first."""

    source: SourceTemplate
    system_in_place: bool = True

    def scope(self, chat: Chat, now: datetime = LEARNING_DATE) -> GoScope:
        """The chat as Go sees it."""
        return scope_of(chat, now, self.source.date_forms, system_in_place=self.system_in_place)

    def text(self, shape: str, context: Context) -> str:
        """With the end of any last answer. Empty if the template refuses the chat."""
        return self.source.whole(marked_chat(shape, context), LEARNING_DATE) or ""

    def pieces(self, shape: str, context: Context, now: datetime = LEARNING_DATE) -> list[PromptPiece]:
        """Those of `text`, and none if it cannot be read."""
        chat = marked_chat(shape, context)
        try:
            return pieces_of(self.source.whole(chat, now) or "", self.scope(chat, now))
        except Unreadable:
            return []
