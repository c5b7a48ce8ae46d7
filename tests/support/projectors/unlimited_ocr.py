from ..families._ocr import VISION
from ._ocr import rows

ROWS = rows("unlimited_ocr", VISION, tile_size=640, processor_type="UnlimitedOcrImageProcessor")
