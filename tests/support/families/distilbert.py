from tests.support.families._row import Row
from tests.support.metrics import ERF_GELU_LIMIT

# Only our file has a table of token types, which is all zeros. Ollama needs it.
ROWS = {"distilbert": Row({"hidden_dim": 192}, is_encoder=True, limit=ERF_GELU_LIMIT, upstream_differs="token_types")}
