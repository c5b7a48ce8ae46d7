"""Find the pre-tokenizer built into llama.cpp that splits text as a tokenizer's own does."""

from dataclasses import dataclass

from gguf_tools.common.errors import Error, nearest

from .files import Step

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    """Llama 3's pattern, with the given rule for digits."""
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, digits: str) -> str:
    """GPT-4o's pattern, which also cuts at a change of case. `ending` may follow each word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_CJK = "[一-龥\u0800-一가-\ud7ff]+"
_CASED = r"\s?[every cased letter]+"  # DeepSeek V2 lists them, in some 200 ranges
# Kimi's is GPT-4o's, with Han characters apart from other letters, and no slash among the line ends.
_KIMI = r"[\p{Han}]+|" + (
    _cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}").replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")
)


@dataclass(frozen=True)
class PreTokenizer:
    """One value of `tokenizer.ggml.pre`, with the regular expressions that it splits by, in order."""

    name: str
    patterns: tuple[str, ...]  # as the models' own files have them; the runtime's are rewritten
    ignore_merges: bool = False  # a word that is a token stays whole; only the name can select this


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (_GPT2,)),
    PreTokenizer("smollm", (r"\p{N}", _GPT2)),
    PreTokenizer("llama-bpe", (_words(r"\p{N}{1,3}"),), ignore_merges=True),
    PreTokenizer("dbrx", (_words(r"\p{N}{1,3}"),)),
    PreTokenizer("qwen2", (_words(r"\p{N}"),)),
    PreTokenizer(
        "qwen35", (rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    PreTokenizer("tekken", (_cased_words("", r"\p{N}"),), ignore_merges=True),
    PreTokenizer("gpt-4o", (_cased_words(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),)),
    PreTokenizer("kimi-k2", (_KIMI,)),
    PreTokenizer("falcon", ("Punctuation(Contiguous)", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    PreTokenizer("bloom", (r" ?[^(\s|[.,!?…。，、।۔،])]+",)),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    PreTokenizer("deepseek-llm", (r"[\r\n]", _CASED, "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _CJK, r"\p{N}")),
    PreTokenizer(
        "deepseek-v3",
        (
            r"\p{N}{1,3}",
            "[一-龥\u3040-ゟ゠-ヿ]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        ),
    ),
)


def recognise_pre_tokenizer(steps: list[Step], ignore_merges: bool) -> PreTokenizer:
    """The pre-tokenizer with the same patterns as the steps. Raises `Error`, naming the nearest, if there is none.

    Of two with the same patterns, the one that agrees on `ignore_merges` is chosen.
    """
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    matches = [known for known in PRE_TOKENIZERS if known.patterns == patterns]
    for match in matches:
        if match.ignore_merges == ignore_merges:
            return match
    if matches:
        return matches[0]
    described = {" then ".join(known.patterns): known.name for known in reversed(PRE_TOKENIZERS)}
    structure = " then ".join(patterns) or "no splitting"
    raise Error(
        f"The pre-tokenizer is not one that llama.cpp is known to have: {structure[:600]}. The nearest is "
        f"'{described[nearest(structure, described)]}'. If another splits alike, pass --pre-tokenizer NAME."
    )


def _patterns(step: Step) -> list[str]:
    """What a step cuts out of the text, as regular expressions; anything else as a description that matches none."""
    if step.type == "ByteLevel":
        patterns = ["(a space in front)"] if step.add_prefix_space else []
        if step.use_regex:
            patterns.append(_GPT2)
        return patterns
    if step.type == "Digits":
        return [r"\p{N}" if step.individual_digits else r"\p{N}+"]
    if step.type == "Split" and "Regex" in step.pattern:
        pattern = step.pattern["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        if pattern.startswith("\\s?[A-Za-z\u00b5À-ÖØ-öø-ƺ") and pattern.endswith("\U0001e900-\U0001e943]+"):
            pattern = _CASED
        # Keeping only the matches is the same as isolating them, for a pattern that matches every character.
        if step.behavior == "Isolated" or (step.behavior == "Removed" and step.invert and pattern.endswith(r"|\s+")):
            return [pattern]
    details = [detail for detail in (*step.pattern.values(), step.behavior) if detail]
    return [f"{step.type}({', '.join(details)})"]
