"""The checksum in the header of a weights file, which detects corrupt tensor data.

It is the SHA-256 digest of the file as safetensors wrote it, inserted as the first metadata entry. Code that
overwrites the weights thus replaces or removes the checksum too, so it is never stale.
"""

import hashlib
import re
import shutil
import struct
from pathlib import Path

_HEADER_LENGTH = struct.Struct("<Q")
_HEADER_START = b'{"__metadata__":{'
_ENTRY_TEMPLATE = b'"topicvae_sha256":"%s",   '  # The padding preserves the 8-byte alignment of the tensors.
_ENTRY_LENGTH = len(_ENTRY_TEMPLATE % (64 * b"0"))
_ENTRY_PATTERN = re.compile(_ENTRY_TEMPLATE % rb"(\w{64})")


def add_checksum(path: Path) -> None:
    """Insert the checksum into the safetensors file `path`, unless it has one."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        with path.open("rb") as source:
            (header_length,) = _HEADER_LENGTH.unpack(source.read(_HEADER_LENGTH.size))
            if source.read(len(_HEADER_START)) != _HEADER_START or _ENTRY_PATTERN.match(source.read(_ENTRY_LENGTH)):
                return
            source.seek(0)
            entry = _ENTRY_TEMPLATE % hashlib.file_digest(source, "sha256").hexdigest().encode()
            source.seek(_HEADER_LENGTH.size + len(_HEADER_START))
            with temporary_path.open("wb") as target:
                target.write(_HEADER_LENGTH.pack(header_length + _ENTRY_LENGTH) + _HEADER_START + entry)
                shutil.copyfileobj(source, target)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def verify_checksum(path: Path) -> None:
    """Raise `ValueError` if the safetensors file `path` has a checksum that its content does not match."""
    with path.open("rb") as file:
        length_bytes, header_start = file.read(_HEADER_LENGTH.size), file.read(len(_HEADER_START))
        if match := _ENTRY_PATTERN.match(file.read(_ENTRY_LENGTH)):
            original_length = max(0, _HEADER_LENGTH.unpack(length_bytes)[0] - _ENTRY_LENGTH)
            digest = hashlib.sha256(_HEADER_LENGTH.pack(original_length) + header_start)
            if hashlib.file_digest(file, lambda: digest).hexdigest() != match[1].decode():
                raise ValueError("The weights file is corrupt: its content does not match the checksum in its header.")
