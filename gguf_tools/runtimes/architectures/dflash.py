"""DFlash, a draft model."""

from ..architecture import RMS_EPSILON, Architecture
from ..builds import NOV_2026

ARCHITECTURE = Architecture(
    since=NOV_2026, own_keys=(RMS_EPSILON, "target_layers"), own_matmuls=("fc.weight",), borrows_from_target=True
)
