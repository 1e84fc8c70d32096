"""A replacement for Numba's disk cache, which would load and execute a corrupted file."""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from numba.core.caching import FunctionCache, IndexDataCacheFile

_DIGEST_BYTES = hashlib.sha256().digest_size


class _VerifiedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Stores one file per key: a SHA-256 digest, then the payload. A mismatch is a cache miss."""

    def _get_path(self, key: object) -> str:
        return str(self._data_path(self._data_name(zlib.crc32(repr(key).encode()))))

    def _compute_digest(self, key: object, payload: bytes) -> bytes:
        header = repr((self._version, self._source_stamp, key)).encode()
        return hashlib.sha256(header + payload).digest()

    def save(self, key: object, data: object) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._get_path(key)) as file:
            file.write(self._compute_digest(key, payload) + payload)

    def load(self, key: object) -> object:
        with suppress(OSError):
            content = Path(self._get_path(key)).read_bytes()
            digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if digest == self._compute_digest(key, payload):
                return pickle.loads(payload)
        return None


class VerifiedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: object, data: object) -> None:
        with suppress(OSError):  # The disk may be full.
            super().save_overload(signature, data)
