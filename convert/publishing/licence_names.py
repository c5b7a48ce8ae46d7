"""Tell the licence files of a source by their names."""

import re

_WORDS = r"LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|(USE|USAGE)[-_ ]POLICY|EULA"
DOCUMENT = re.compile(r".*\.(md|txt|rst|pdf|html?|docx)|[^.]*|.*\.(\d+|[A-Z][A-Z0-9]{2,})", re.DOTALL)
# Beside other words only in capitals or in such phrases, since license_plates.txt may be somebody's training data.
_LICENCE = re.compile(
    rf"(.*[-_ .])?({_WORDS})([-_ .].*)?|(?i:((model|code|acceptable)[-_ ])?({_WORDS})([-_ ](model|code))?(\..*)?)"
    r"|(?i:.*licen[cs]e[-_ ]agreement.*)|(PATENTS|TERMS([-_]OF[-_]USE)?)(\..*)?"
)


def is_licence(name: str) -> bool:
    """Whether a file of this name holds terms, a notice or a policy of use."""
    return bool(_LICENCE.fullmatch(name) and DOCUMENT.fullmatch(name)) and not name.startswith(".")
