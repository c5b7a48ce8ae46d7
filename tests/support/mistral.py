"""mistral-common, from where `make test` puts it.

It is kept out of the environment, since the `gguf` package would import it into every command, and so into benchmarks.
"""

import sys
from pathlib import Path

from .commands import ROOT

sys.path.append(_FOLDER := str(ROOT / ".cache/mistral"))
try:
    import mistral_common
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
finally:
    sys.path.remove(_FOLDER)

__all__ = ["DATA", "ChatCompletionRequest", "MistralTokenizer", "Tekkenizer"]
DATA = Path(mistral_common.__file__).parent / "data"
