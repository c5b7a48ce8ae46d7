"""What the Hub takes in a card's front matter. It refuses a whole commit for one bad value there."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

# The identifiers of https://huggingface.co/docs/hub/repositories-licenses, as of August 2026.
_LICENCES = re.compile(
    r"apache-2\.0|mit|isc|zlib|unlicense|wtfpl|ncsa|postgresql|ms-pl|bsd(-2-clause|-3-clause(-clear)?)?"
    r"|(afl|osl)-3\.0|(artistic|ecl|mpl|etalab)-2\.0|bsl-1\.0|epl-[12]\.0|eupl-1\.[12]|lppl-1\.3c|ofl-1\.1"
    r"|gfdl|agpl-3\.0|gpl(-[23]\.0)?|lgpl(-2\.1|-3\.0|-lr)?"
    r"|cc|cc0-1\.0|cc-by-(2\.5|[234]\.0|(sa|nc-nd)-[34]\.0|nc(-sa)?-[234]\.0|nd-4\.0)"
    r"|c-uda|cdla-(sharing-1|permissive-[12])\.0|odc-by|odbl|pddl|openmdw-1\.[01]"
    r"|openrail(\+\+)?|(bigscience|bigcode|creativeml)-openrail-m|bigscience-bloom-rail-1\.0"
    r"|llama(2|3|3\.[123]|4)|gemma|grok2-community|apple-(ascl|amlr)|(h|intel)-research"
    r"|deepfloyd-if-license|fair-noncommercial-research-license|unknown|other"
)
_ID_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?!.*(--|\.\.))({_ID_PART}/)?{_ID_PART}", re.ASCII)
_LANGUAGE = re.compile(r"[a-z]{2,3}|code|multilingual")
_LICENCE_NAME = re.compile(r"[a-z0-9.-]+")
_LINK = re.compile(r"https?://\S+|[\w./-]+")
RELATIONS = ("adapter", "merge", "quantized", "finetune")

# By key: the test of a value, what it must be, and whether the key takes a list of them.
_RULES: dict[str, tuple[Callable[[str], object], str, bool]] = {
    "license": (
        _LICENCES.fullmatch,
        "one of the Hub's ids, such as apache-2.0, or else other, with a license_name",
        True,
    ),
    "license_name": (_LICENCE_NAME.fullmatch, "made of lower-case letters, digits, dots and hyphens", False),
    "license_link": (_LINK.fullmatch, "a web address, or the name of a file such as LICENSE", False),
    "base_model": (_HUB_ID.fullmatch, "a Hub id, such as org/model", True),
    "base_model_relation": (RELATIONS.__contains__, f"one of {', '.join(RELATIONS)}", False),
    "language": (_LANGUAGE.fullmatch, "an ISO 639 code such as en (en-US goes in language_bcp47)", True),
    "datasets": (str.strip, "a dataset's id", True),
    "tags": (str.strip, "a word", True),
    "pipeline_tag": (str.strip, "a task, such as text-generation", False),
}


def refusals(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key for which the Hub would refuse a card, with a clause that says why."""
    for key, (is_valid, wanted, takes_list) in _RULES.items():
        if (given := fields.get(key, "")) not in ("", "null", "~"):
            for value in given if takes_list and isinstance(given, list) else [given]:
                if not (isinstance(value, str) and is_valid(value)):
                    yield key, f"{key} has {value!r:.100}, but must be {wanted}"


def is_hub_id(name: str) -> bool:
    """Whether it has the form of one."""
    return bool(_HUB_ID.fullmatch(name))


def licence_fields(terms: Mapping[str, str]) -> dict[str, Any]:
    """`license` and `license_name` as the Hub takes them. A licence that it does not list is `other`, with a name."""
    stated = [_slug(each) for each in terms.get("license", "").split(",") if each.strip()]  # as a GGUF key has a list
    ids = list(dict.fromkeys(each if _LICENCES.fullmatch(each) else "other" for each in stated))
    unlisted = [each for each in stated if not _LICENCES.fullmatch(each)]
    name = _slug(terms.get("license_name") or "-and-".join(unlisted)).replace("+", "-plus")
    return {"license": ids[0] if len(ids) == 1 else ids, "license_name": name}


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.+]+", "-", text.lower()).strip("-")


def language_codes(languages: Iterable[str]) -> list[str]:
    """Those that are codes, without any region or script: `en` for `en-US`."""
    codes = (re.split("[-_]", each.strip().lower())[0] for each in languages)
    return list(dict.fromkeys(filter(_LANGUAGE.fullmatch, codes)))
