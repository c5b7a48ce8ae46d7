"""gguf-publish and --resume take earlier work as current while `OUTPUT_VERSION` stays, so it must rise with the bytes.

Not held here, since torch's sums differ between CPUs: all that runs the model, which is Hessians, the Fisher, measured
importance matrices, budgets, YAQA and generated text. Nor are the settings of a model type that its first row lacks,
or the layout of saved work. Whoever changes one of those raises the version unprompted.
"""

import json

import pytest

from gguf_tools.common.version import OUTPUT_VERSION
from tests.support import known_bytes

KNOWN, CASES = json.loads(known_bytes.KNOWN.read_text()), known_bytes.cases()
RECORD = "run `python -m tests.support.known_bytes`"


def test_the_digests_are_those_of_this_version_and_of_these_cases():
    assert (KNOWN["output_version"], KNOWN["digests"].keys()) == (OUTPUT_VERSION, CASES.keys()), f"Please {RECORD}."


@pytest.mark.parametrize("name", CASES)
def test_the_bytes_are_known(name, tmp_path):
    assert CASES[name](tmp_path) == KNOWN["digests"].get(name), (
        f"The bytes of '{name}' are not the known ones. If that is meant, raise OUTPUT_VERSION in "
        f"gguf_tools/common/version.py, so that published files are built again, and {RECORD}. Never edit a digest."
    )
