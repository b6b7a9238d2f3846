"""How far the logs of ended workers were read, in case an orphan writes on."""

import struct

MAX_FILES = 32_768
_RECORD = struct.Struct("qq")


class Offsets:
    """Sixteen bytes a file, since a busy node makes tens of thousands in an hour."""

    def __init__(self) -> None:
        self._records = bytearray()

    def put(self, name: str, offset: int) -> None:
        self._records += _RECORD.pack(hash(name), offset)
        if len(self._records) > MAX_FILES * _RECORD.size:
            del self._records[: _RECORD.size]

    def get(self, name: str) -> int:
        at = self._records.rfind(struct.pack("q", hash(name)))
        return int(_RECORD.unpack_from(self._records, at)[1]) if at % _RECORD.size == 0 else 0
