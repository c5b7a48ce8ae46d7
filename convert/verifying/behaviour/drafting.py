"""Run an MTP head, and count how many of its tokens the model accepts. No source tells how many that should be."""

from dataclasses import replace

from gguf_tools.runtimes.installed import Runtime

from ...text.chunks import BUILT_IN_TEXT, context_length
from ..runtime_verdicts import Observed
from .session import Differs, Session, Setup
from .trial import observe

_TOKENS = 128


def observe_drafting(runtime: Runtime, setup: Setup) -> Observed:
    """The model goes on with a sentence of the built-in text, and the head proposes each next token but one."""
    if runtime.is_ollama:
        return Observed(runtime.name, not_checked={"mtp": "Ollama does not draft with an MTP head."})
    shares = []

    def check(session: Session) -> None:
        prompt = BUILT_IN_TEXT.read_text(encoding="utf-8").partition(",")[0]
        proposed, accepted = session.drafted(prompt, min(_TOKENS, context_length(setup.model.metadata) // 2))
        if not proposed:
            raise Differs("It drafts no token with the MTP head.")
        shares.append(round(accepted / proposed, 4))

    observed = observe(runtime, replace(setup, drafts=True), {"mtp": check})
    return replace(observed, mtp_acceptance=next(iter(shares), None))


def add_drafting(observed: Observed, runtime: Runtime, setup: Setup) -> None:
    """For a file with MTP layers of its own. It is of full use in a runtime that cannot draft with them."""
    if "loading" not in observed.held:
        return
    drafting = observe_drafting(runtime, setup)
    if "mtp" in drafting.held:
        observed.held.append("mtp")
        observed.mtp_acceptance = drafting.mtp_acceptance
    else:
        reasons = [*(it.text for it in drafting.differences.values()), *drafting.not_checked.values()]
        observed.not_checked["mtp"] = reasons[0]
