"""What an AMD code object (`.hsaco`) says about its kernel, in the MessagePack of an ELF note."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from d4r.errors import InputError

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_NOTE_SECTION, _EMPTY_SECTION = 7, 8
_METADATA_NOTE = (b"AMDGPU\0", 32)


class CodeObject(NamedTuple):
    architecture: str
    entry_point: str
    vector_registers: int
    scalar_registers: int
    spills: int
    """Registers that did not fit, of either kind."""
    lds_bytes: int
    scratch_bytes: int
    wave_size: int


def _notes(code: bytes) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    """Each note's owner and type, and its content."""
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQ24x", code, table + at * entry_size) for at in range(count)]
    # HIP is handed a code object without its length, and trusts these.
    if any(start + size > len(code) for kind, start, size in sections if kind != _EMPTY_SECTION):
        raise ValueError("a section lies past the end")
    for kind, at, size in sections:
        end = at + size
        while kind == _NOTE_SECTION and at < end:
            owner_size, content_size, note_type = struct.unpack_from("<3I", code, at)
            content = at + 12 + owner_size + -owner_size % 4
            yield (code[at + 12 :][:owner_size], note_type), code[content : content + content_size]
            at = content + content_size + -content_size % 4


def read_code_object(code: bytes) -> CodeObject:
    import msgpack

    try:
        if not code.startswith(_ELF64_LITTLE_ENDIAN):
            raise ValueError("not ELF")
        metadata = msgpack.unpackb(dict(_notes(code))[_METADATA_NOTE])
        (kernel,) = metadata["amdhsa.kernels"]
        return CodeObject(
            architecture=str(metadata["amdhsa.target"]).rpartition("--")[2].partition(":")[0],
            entry_point=str(kernel[".name"]),
            vector_registers=int(kernel[".vgpr_count"]),
            scalar_registers=int(kernel[".sgpr_count"]),
            spills=int(kernel[".vgpr_spill_count"]) + int(kernel[".sgpr_spill_count"]),
            lds_bytes=int(kernel[".group_segment_fixed_size"]),
            scratch_bytes=int(kernel[".private_segment_fixed_size"]),
            wave_size=int(kernel[".wavefront_size"]),
        )
    except (struct.error, msgpack.UnpackException, ValueError, KeyError, TypeError, OverflowError):
        raise InputError("a kernel is not a whole AMD code object; pack the model again") from None
