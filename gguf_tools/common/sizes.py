"""Numbers of bytes, as people write them."""

import re

from .errors import Error

_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_SIZE = r"(?P<number>\d+(?:\.\d*)?)\s*(?P<prefix>[KMGT]?)(?P<binary>I?)B?"
_ROUNDS_TO_1000 = 999.95


def byte_count(size: int | str) -> int:
    """The bytes in a number, or in text such as 500M, 4.5GB or 2GiB. Raises Error unless that is at least one."""
    match = re.fullmatch(_SIZE, str(size).strip().upper())
    if match:
        base = 1024 if match["binary"] else 1000
        unit: int = base ** _POWERS[match["prefix"]]
        count = float(match["number"]) * unit
        if count >= 1:
            return round(count)
    raise Error(f"'{size}' is not a size. Give bytes, or a number with K, M, G or T, such as 4.5G.")


def size_text(size: float) -> str:
    """A number of bytes in decimal units, such as 512 B or 4.5 GB."""
    if size < _ROUNDS_TO_1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < _ROUNDS_TO_1000:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.2f} TB"
