from ._row import Row

ROWS = {
    "bert": Row({}, is_encoder=True),
}
