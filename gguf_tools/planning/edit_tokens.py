"""Give tokens the roles and the types that the options name."""

from collections.abc import Iterator

from ..common.diagnostics import Diagnostic, note
from ..common.errors import Error, some
from ..container.values import Kind, Metadata, array, natural
from ..options import KeyOptions
from ..options.values import TOKEN_TYPES, special_token_key
from ..runtimes import known_tokens

TOKENS_KEY, _TYPES_KEY = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_NORMAL, _CONTROL, _USER_DEFINED = (TOKEN_TYPES[name] for name in ("normal", "control", "user-defined"))
_UNKNOWN, _BYTE = 2, 6
_FOUND_IN_TEXT = (_UNKNOWN, _CONTROL, _USER_DEFINED)  # whole, before the rest of a text is cut into tokens


def edit_tokens(metadata: Metadata, options: KeyOptions) -> list[Diagnostic]:
    """Change `metadata` in place, and give warnings. Raises `Error` for a token that the file lacks."""
    sets_types = options.token_types or options.token_types_by_id
    if not (sets_types or options.special_tokens or options.special_token_ids):
        return []
    if TOKENS_KEY not in metadata or not metadata[TOKENS_KEY].is_array_of(Kind.STRING):
        flag = "--token-type" if sets_types else "--special-token"
        raise Error(f"The file has no tokenizer. Leave out {flag} and {flag}-by-id.")
    tokens: list[str] = metadata[TOKENS_KEY].decode()
    warnings = _set_roles(metadata, tokens, options)
    return warnings + _set_types(metadata, tokens, options) if sets_types else warnings


def _set_roles(metadata: Metadata, tokens: list[str], options: KeyOptions) -> list[Diagnostic]:
    chosen, warnings = {}, []
    for role, text in options.special_tokens.items():
        ids = _ids_of(text, tokens, "--special-token-by-id")
        if len(ids) > 1:
            doubt = f"The tokens {some(map(str, ids))} are all {text!r:.80}, and {role} gets the first."
            warnings.append(note("ambiguous-token", role, doubt))
        chosen[role] = ids[0]
    for role, number in (chosen | dict(options.special_token_ids)).items():
        _require_id(number, tokens, role)
        metadata[special_token_key(role)] = natural(number)
    return warnings


def _set_types(metadata: Metadata, tokens: list[str], options: KeyOptions) -> list[Diagnostic]:
    stored = metadata.get(_TYPES_KEY, array(Kind.INT32, [_NORMAL] * len(tokens)))  # llama.cpp's default
    if not stored.is_array_of(Kind.INT32) or stored.length != len(tokens):
        raise Error(f"{_TYPES_KEY} does not hold a type for each token. Convert the model again.")
    named = options.token_types.items()
    chosen = {number: name for text, name in named for number in _ids_of(text, tokens, "--token-type-by-id")}
    chosen |= {int(number): name for number, name in options.token_types_by_id.items()}
    kinds: list[int] = stored.decode()
    warnings: list[Diagnostic] = []
    for number, name in chosen.items():
        _require_id(number, tokens, "--token-type-by-id")
        if kinds[number] == _BYTE:
            raise Error(
                f"{tokens[number]!r:.80} stands for a byte, which llama.cpp could then not print. Leave it out."
            )
        warnings += _side_effects(tokens[number], kinds[number], name)
        kinds[number] = TOKEN_TYPES[name]
    metadata[_TYPES_KEY] = array(Kind.INT32, kinds)
    return warnings


def _side_effects(text: str, before: int, name: str) -> Iterator[Diagnostic]:
    after, subject = TOKEN_TYPES[name], text[:80]
    forced = _CONTROL if text in known_tokens.STOPS else _USER_DEFINED if text in known_tokens.PRINTED else after
    if forced != after:
        outcome = "ends a reply there" if forced == _CONTROL else "always prints it"
        yield note("no-effect", subject, f"llama.cpp knows {text!r} by its text, and {outcome}, whatever its type.")
    elif before in _FOUND_IN_TEXT and after not in _FOUND_IN_TEXT:
        warning = (
            f"As a token of the type {name}, {text!r:.80} may be cut into pieces in a prompt. user-defined is not."
        )
        yield note("tokenization-changed", subject, warning)
    elif before == _NORMAL and after in _FOUND_IN_TEXT:
        warning = f"{text!r:.80} is now cut out of a prompt wherever it stands, and is no longer decoded when printed."
        yield note("tokenization-changed", subject, warning)


def _ids_of(text: str, tokens: list[str], flag_by_id: str) -> list[int]:
    if ids := [number for number, token in enumerate(tokens) if token == text]:
        return ids
    raise Error(f"The file has no token {text!r:.80}. Correct it, or give its id with {flag_by_id}.")


def _require_id(number: int, tokens: list[str], purpose: str) -> None:
    if number >= len(tokens):
        raise Error(f"There is no token {number} for {purpose}. Give an id from 0 to {len(tokens) - 1}.")
