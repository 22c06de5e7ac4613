"""Read and write Megatron's PREFIX.bin and PREFIX.idx on a little-endian machine.

Uses only the standard library, so that importing it costs a process no memory to speak of.
"""

import struct
from array import array
from collections.abc import Sequence
from pathlib import Path

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
# Magic, version, dtype code, sequences, documents plus one.
HEADER = struct.Struct("<9sQBQQ")
# Megatron's integer dtype codes, as `array` spells them.
TYPECODES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}
U16, I32 = 8, 4


def write(prefix: Path, documents: Sequence[Sequence[int]], vocabulary: int) -> None:
    """Store each document as one sequence, in the dtype that Megatron would choose."""
    dtype = U16 if vocabulary < 65500 else I32
    tokens, lengths, offsets = array(TYPECODES[dtype]), array("i"), array("q")
    for document in documents:
        lengths.append(len(document))
        offsets.append(len(tokens) * tokens.itemsize)
        tokens.extend(document)
    boundaries = array("q", range(len(documents) + 1))
    header = HEADER.pack(MAGIC, VERSION, dtype, len(lengths), len(boundaries))
    Path(f"{prefix}.bin").write_bytes(tokens)
    Path(f"{prefix}.idx").write_bytes(b"".join([header, lengths, offsets, boundaries]))


def read(prefix: Path) -> Sequence[int]:
    """Return the tokens of all sequences, joined in the order of the index."""
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, dtype, count, _ = HEADER.unpack_from(index)
    if (magic, version) != (MAGIC, VERSION) or dtype not in TYPECODES:
        raise ValueError(f"{prefix}.idx is not a Megatron index of integer tokens")
    table = struct.unpack_from(f"<{count}i{count}q", index, HEADER.size)

    data = Path(f"{prefix}.bin").read_bytes()
    tokens = array(TYPECODES[dtype])
    for length, offset in zip(table[:count], table[count:], strict=True):
        tokens.frombytes(data[offset : offset + length * tokens.itemsize])
    if not len(data) == len(tokens) * tokens.itemsize == sum(table[:count]) * tokens.itemsize:
        raise ValueError(f"{prefix}.bin does not have the size that its index describes")
    return tokens
