"""Numbers of bytes, as people write them."""

import re

from .errors import Error

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def byte_count(size: int | str) -> int:
    """From a number, or from text such as 500M, 4.5GB or 2GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*([KMGT]?)(I?)B?", str(size).strip().upper())
    unit = 0 if not match else 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
    if not match or float(match[1]) * unit < 1:
        raise Error(f"'{size}' is not a size. Give bytes, or a number with K, M, G or T, such as 4.5G.")
    return round(float(match[1]) * unit)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"
