"""Compare a runtime's prompts with those of transformers."""

import os
from collections.abc import Sequence
from datetime import datetime

from ...reports import Behaviour
from .chats import ChatCase, Prompts
from .server import Refused
from .session import Differs, NotShown, Session

UNMATCHED = "ollama-unmatched"  # accepts what a Modelfile itself says that it cannot match
_IN_EVERY_PROMPT = ("chat", "date", "system", "renderer")  # among the features that it may name
_SHOWN_BEFORE, _SHOWN_AFTER = 20, 40  # characters around the first that differs


def prompt_beside_source(session: Session, prompts: Prompts, case: ChatCase, bos: str) -> tuple[str, str | None]:
    """The runtime's prompt, and how it differs, if it does. `bos` is the text of the token that the runtime adds."""
    before = datetime.now()
    found = session.prompt(case.chat, case.think)
    shared, nearest = -1, ""
    for right in prompts.right_ones(case, before, datetime.now()):  # a template may print the time
        right = right.removeprefix(bos)
        if right == found:
            return found, None
        if (length := len(os.path.commonprefix([right, found]))) > shared:  # noqa: RUF071 - they are no paths
            shared, nearest = length, right
    part = slice(max(shared - _SHOWN_BEFORE, 0), shared + _SHOWN_AFTER)
    return found, f"The prompt of {case.label} has {found[part]!r}, where the source's has {nearest[part]!r}."


def known_causes(session: Session, behaviour: Behaviour) -> list[str]:
    """What is known beforehand of why this may differ, such as the Modelfile's own sentences."""
    return [text for name, text in session.unmatched.items() if name in (behaviour, *_IN_EVERY_PROMPT)]


def check_prompts(
    prompts: Prompts, behaviour: Behaviour, cases: Sequence[ChatCase], bos: str, session: Session
) -> None:
    """Each must be the source's to the character."""
    if not cases:
        raise NotShown("The chat template takes no plain chat.")
    for case in cases:
        try:
            _, difference = prompt_beside_source(session, prompts, case, bos)
        except Refused as refusal:
            difference = f"It makes no prompt of {case.label}: {refusal}."
        if difference:
            causes = known_causes(session, behaviour)
            raise Differs(" ".join([difference, *causes]), [UNMATCHED] if causes else [])
