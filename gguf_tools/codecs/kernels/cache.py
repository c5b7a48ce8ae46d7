"""numba's cache of compiled kernels, made so that no fault of its files costs more than a recompile."""

import contextlib
import pickle
import zlib
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


class _CheckedFiles:
    """Wraps the index and data files of one kernel. Damaged machine code would crash, or give wrong bytes."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        """The entry for a signature and a CPU; None if there is no sound one."""
        try:
            stored = self._files.load(key)
            if stored is None:
                return None
            checksum, payload = stored
            if zlib.crc32(payload) == checksum:
                stored_key, entry = pickle.loads(payload)
                if stored_key == key:  # a damaged index may point to another signature's file
                    return entry
        except Exception:  # a damaged pickle can raise anything
            pass
        self.flush()  # so that the recompiled kernel can be saved
        return None

    def save(self, key: Any, entry: Any) -> None:
        """Store an entry with its key and a checksum."""
        payload = dumps((key, entry))
        self._files.save(key, (zlib.crc32(payload), payload))

    def flush(self) -> None:
        """Empty the index, if it can be written."""
        with contextlib.suppress(OSError):
            self._files.flush()


class KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of one function. Making it raises RuntimeError if there is no folder that can be written."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Keep a compiled kernel, unless the cache is full, read-only or damaged beyond repair."""
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
