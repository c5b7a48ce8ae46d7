"""The short texts that the source runs for these checks, in the same pass as the sample."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gguf import Keys

from gguf_tools.container.values import Metadata, value_at
from gguf_tools.runtimes.known_tokens import STOPS

from ...mapping.blocks.qwen_reranker import RERANK_TEMPLATE_KEY
from ...templates.chat_template import has_chat_template
from ...templates.conversations import Conversation
from ...text.chunks import AddedTokens, bos_of, context_length
from ...tokenizer.known_texts import never_stops
from ..reference import Output
from ..vocabulary import AWKWARD_TEXTS, STOP_KEYS, text_of
from .chats import ChatCase, Prompts, asking

QUERY = "Why does bread rise?"
DOCUMENTS = (
    "Yeast gives off carbon dioxide, and Gluten keeps it in the dough.",
    "A cold dough rises slowly, and tends to taste better.",
    "The ferry left Ålesund at 6:15, before the fog had lifted.",
)
# Each answer is complete, so a model that can end a turn does so after it.
EXCHANGES = {
    "What is the capital of France? Answer in one sentence.": "The capital of France is Paris.",
    "What is two plus two? Answer in one sentence.": "Two plus two is four.",
    "Hello!": "Hello! How can I help you today?",
}
_ROOM_TO_GO_ON = 32  # tokens


@dataclass(frozen=True)
class AnsweredTurn:
    """A question and its answer in the source's template, up to where the model is to stop."""

    case: ChatCase
    text: str
    said: str  # what the model has written by then
    closing: str  # what the template writes after the text


def turns_of(metadata: Metadata) -> Iterator[AnsweredTurn]:
    """Those that the template renders."""
    if not has_chat_template(metadata):
        return
    prompts, tokens = Prompts(metadata), set(value_at(metadata, Keys.Tokenizer.LIST))
    stops = {text_of(metadata, key) for key in STOP_KEYS} | (STOPS & tokens) - never_stops(tokens)
    for question, answer in EXCHANGES.items():
        case = asking(question)
        finished = Conversation([*case.chat.messages, {"role": "assistant", "content": answer}])
        whole, prompt = prompts.text(ChatCase(case.label, finished), is_finished=True), prompts.text(case)
        if prompt and answer in whole:
            end = whole.rindex(answer) + len(answer)
            end = min((at for stop in stops if stop and (at := whole.find(stop, end)) >= 0), default=end)
            said = whole[len(prompt) : end] if whole.startswith(prompt) else answer
            yield AnsweredTurn(case, whole[:end], said, whole[end:])


def further_inputs(
    metadata: Metadata, output: Output, encode: Callable[[list[str]], list[list[int]]]
) -> dict[str, list[int]]:
    """The source's tokens of each: by the text of a turn, by a text to embed, or by the document of a pair."""
    template = value_at(metadata, RERANK_TEMPLATE_KEY)
    if output == "logits":
        texts = [turn.text for turn in turns_of(metadata)]
    elif output == "states":
        texts = [text for text in (*AWKWARD_TEXTS, *DOCUMENTS) if text]
    elif template:
        texts = [_filled(template, document) for document in DOCUMENTS]
    else:
        texts = [QUERY, *DOCUMENTS]
    tokens = dict(zip(["", "a", *texts], encode(["", "a", *texts]), strict=True))
    added = AddedTokens.of(tokens.__getitem__)

    if output == "logits":
        inputs = {text: added.as_prompt(tokens[text], bos_of(metadata)) for text in texts}
    elif output == "states":
        inputs = {text: tokens[text] for text in texts}
    elif template:
        inputs = {it: added.removed_from(tokens[text]) for it, text in zip(DOCUMENTS, texts, strict=True)}
    else:  # RoBERTa has two separators between the texts of a pair
        first = tokens[QUERY] + added.closing * bool(value_at(metadata, Keys.Tokenizer.ADD_SEP))
        inputs = {it: first + tokens[it][len(added.opening) :] for it in DOCUMENTS}
    most = context_length(metadata) - _ROOM_TO_GO_ON * (output == "logits")
    rows = len(value_at(metadata, Keys.Tokenizer.LIST))
    return {key: ids for key, ids in inputs.items() if 0 < len(ids) < most and max(ids) < rows}


def _filled(template: str, document: str) -> str:
    return re.sub(r"\{(query|document)\}", lambda field: QUERY if field[1] == "query" else document, template)
