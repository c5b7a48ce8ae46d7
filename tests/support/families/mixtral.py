from ._row import Row
from ._settings import LOCAL

ROWS = {
    "mixtral": Row(LOCAL, left_out={"mapping.blocks.experts.stack": lambda parts, real: real(parts[::-1])}),
}
