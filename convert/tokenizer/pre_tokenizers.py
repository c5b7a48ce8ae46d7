"""Name the splitter built into llama.cpp that does what a tokenizer's pre-tokenizer does."""

from dataclasses import dataclass

from gguf_tools.common.errors import Error, nearest

from .files import Step

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_CJK = "[一-龥\u0800-一가-\ud7ff]+"
_CASED = r"\s?[every cased letter]+"  # DeepSeek V2 lists them, in some 200 ranges
_KIMI = r"[\p{Han}]+|" + (
    _cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")
)


@dataclass(frozen=True)
class Splitter:
    name: str
    patterns: tuple[str, ...]  # as the models' own files have them; the runtime's are rewritten
    ignore_merges: bool = False  # a word that is a token stays whole; only the name can select this


SPLITTERS = (
    Splitter("gpt-2", (_GPT2,)),
    Splitter("smollm", (r"\p{N}", _GPT2)),
    Splitter("llama-bpe", (_words(r"\p{N}{1,3}"),), ignore_merges=True),
    Splitter("dbrx", (_words(r"\p{N}{1,3}"),)),
    Splitter("qwen2", (_words(r"\p{N}"),)),
    Splitter(
        "qwen35", (rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    Splitter("tekken", (_cased_words("", r"\p{N}"),), ignore_merges=True),
    Splitter("gpt-4o", (_cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),)),
    Splitter("kimi-k2", (_KIMI,)),
    Splitter("falcon", ("Punctuation(Contiguous)", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    Splitter("bloom", (r" ?[^(\s|[.,!?…。，、।۔،])]+",)),
    Splitter("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    Splitter("deepseek-llm", (r"[\r\n]", _CASED, "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _CJK, r"\p{N}")),
    Splitter(
        "deepseek-v3",
        (
            r"\p{N}{1,3}",
            "[一-龥\u3040-ゟ゠-ヿ]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        ),
    ),
)


def splitter_for(steps: list[Step], ignore_merges: bool) -> Splitter:
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    matches = [splitter for splitter in SPLITTERS if splitter.patterns == patterns]
    if matches:
        return min(matches, key=lambda splitter: splitter.ignore_merges != ignore_merges)
    described = {" then ".join(splitter.patterns): splitter.name for splitter in reversed(SPLITTERS)}
    structure = " then ".join(patterns) or "no splitting"
    raise Error(
        f"The pre-tokenizer is not one that llama.cpp is known to have: {structure[:600]}. The nearest is "
        f"'{described[nearest(structure, described)]}'. If another splits alike, pass --pre-tokenizer NAME."
    )


def _patterns(step: Step) -> list[str]:
    """What a step cuts out of the text, as regular expressions; anything else as a description that matches none."""
    if step.type == "ByteLevel":
        return ["(a space in front)"] * bool(step.add_prefix_space) + [_GPT2] * step.use_regex
    if step.type == "Digits":
        return [r"\p{N}" if step.individual_digits else r"\p{N}+"]
    if step.type == "Split" and "Regex" in step.pattern:
        pattern = step.pattern["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        if pattern.startswith("\\s?[A-Za-z\u00b5À-ÖØ-öø-ƺ") and pattern.endswith("\U0001e900-\U0001e943]+"):
            pattern = _CASED
        # Keeping only the matches is the same as isolating them, for a pattern that matches every character.
        if step.behavior == "Isolated" or (step.behavior == "Removed" and step.invert and pattern.endswith(r"|\s+")):
            return [pattern]
    return [f"{step.type}({', '.join(filter(None, [*step.pattern.values(), step.behavior]))})"]
