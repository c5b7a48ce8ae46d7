"""Start a runtime, put it through some checks, and note what each has shown."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeAlias

from gguf_tools.common.steps import log_step
from gguf_tools.runtimes.architectures import hyperparameter
from gguf_tools.runtimes.installed import Runtime
from gguf_tools.runtimes.requirements import requirements

from ...reports import Behaviour
from ..differences import Mismatch
from ..runtime_verdicts import Observed, accept_name
from .llama_server import llama_server
from .ollama import ollama
from .server import Refused, ServerDown
from .session import Differs, NotShown, Session, Setup

# A check returns if the behaviour holds, and otherwise raises `Differs` or `NotShown`.
Checklist: TypeAlias = Mapping[Behaviour, Callable[[Session], None]]


def started(runtime: Runtime, setup: Setup) -> AbstractContextManager[Session]:
    """Entering it raises `ServerDown` or `NotShown`, if the files cannot be served."""
    log_step("Running %s in %s", setup.projector or setup.mtp_head or setup.model.paths[0], runtime.name)
    return ollama(runtime, setup) if runtime.is_ollama else llama_server(runtime.program, setup)


def observe(runtime: Runtime, setup: Setup, checks: Checklist) -> Observed:
    """A server that crashes or hangs, whenever that is, fails `loading`, and leaves the other checks undone."""
    observed, due = Observed(runtime.name), dict(checks)
    try:
        with started(runtime, setup) as session:
            session.tokens("Hello")  # Ollama loads a file only when it is first needed
            for behaviour, check in checks.items():
                _apply(check, session, behaviour, observed)
                del due[behaviour]
    except NotShown as reason:
        observed.not_checked["loading"] = str(reason)
    except (ServerDown, Refused) as failure:
        text = str(failure) if isinstance(failure, ServerDown) else f"It does not run the file: {failure}."
        text += "" if runtime.is_ollama else _known_needs(setup)
        observed.differences["loading"] = Mismatch((accept_name("loading"),), text)
    else:
        observed.held.insert(0, "loading")
    observed.not_checked |= dict.fromkeys(due, "The file did not run.")
    return observed


def _known_needs(setup: Setup) -> str:
    """A cause that llama.cpp's log does not name. Where the guard stops an older one, it tells of a tensor too many."""
    if hyperparameter(setup.model.metadata, "decoder_start_token_id") is not None:
        return " Of llama.cpp's programs, only llama-completion runs an encoder-decoder."
    needs = requirements(setup.model.metadata, ((name, it.type) for name, it in setup.model.tensors.items()))
    return f" The file needs a recent llama.cpp, for {needs[0]}." if needs else ""


def _apply(check: Callable[[Session], None], session: Session, behaviour: Behaviour, observed: Observed) -> None:
    try:
        check(session)
    except Differs as difference:
        names = accept_name(behaviour), *difference.names
        observed.differences[behaviour] = Mismatch(names, str(difference), is_fault=not difference.is_minor)
    except Refused as refusal:
        observed.differences[behaviour] = Mismatch((accept_name(behaviour),), f"The request fails: {refusal}.")
    except NotShown as reason:
        observed.not_checked[behaviour] = str(reason)
    except (KeyError, IndexError) as lacking:
        observed.not_checked[behaviour] = f"This version answers in a form that we do not know: {lacking!r}."
    else:
        observed.held.append(behaviour)
