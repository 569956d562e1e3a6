"""A partition's blocks as a file on its executor.

A cached RDD would be streamed from the JVM and unpickled on every pass. A file is memory-mapped one
block at a time: the operating system caches it if memory allows and reads it again if not, and a
worker never holds more than one block. The files are in Spark's own scratch directories, which
Spark removes when the application ends, even after a crash.

Each block starts on a page boundary, with a header and then these arrays of 8-byte elements:

    values (width, n), [weights (n,)], [labels (n,)], [offsets (n + 1,), entries (entry_width, m)]

For a `PackedBlock` they hold its remainder, and its `float32_indices` and `float32_values` follow.
"""

import contextlib
import errno
import mmap
import os
import shutil
import socket
import struct
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, RaggedBlock, SparseBlock, get_unit_weights
from spark_em.core.errors import StorageError
from spark_em.core.ragged import Ragged
from spark_em.core.sequences import SequenceBlock
from spark_em.execution.packed_blocks import PackedBlock, StoredBlock, unpack_block

#: The fields of `_Header`, padded to a cache line.
_HEADER_FORMAT = struct.Struct("<qqqqqqB???12x")
#: A header stores the type of its block as an index into this tuple.
_BLOCK_TYPES: tuple[type[Block], ...] = (Block, SparseBlock, SequenceBlock)
_PAGE_BYTES = mmap.ALLOCATIONGRANULARITY
#: An older directory is taken to be abandoned. If its fit still runs, the files are rebuilt.
_MAX_DIRECTORY_AGE_SECONDS = 24 * 3600
_DIRECTORY_PREFIX = "spark-em-"


class _Header(NamedTuple):
    width: int
    row_count: int
    entry_width: int
    entry_count: int
    float32_width: int
    float32_length: int
    type_index: int
    has_weights: bool
    has_labels: bool
    has_missing: bool

    @property
    def dense_value_count(self) -> int:
        """The number of elements in the values, weights and labels."""
        return self.row_count * (self.width + int(self.has_weights) + int(self.has_labels))

    @property
    def element_count(self) -> int:
        """The number of elements before the float32 columns and their indices."""
        if not issubclass(_BLOCK_TYPES[self.type_index], RaggedBlock):
            return self.dense_value_count
        return self.dense_value_count + self.row_count + 1 + self.entry_width * self.entry_count

    @property
    def block_bytes(self) -> int:
        """The size of the header and the arrays, without the padding that follows them."""
        float32_bytes = self.float32_width * (8 + 4 * self.float32_length)
        return _HEADER_FORMAT.size + 8 * self.element_count + float32_bytes

    @property
    def widened_bytes(self) -> int:
        """What `block_bytes` would be if all columns were float64."""
        value_count = self.element_count + self.float32_width * self.float32_length
        return _HEADER_FORMAT.size + 8 * value_count


def _round_up_to_page(byte_count: int) -> int:
    return byte_count + -byte_count % _PAGE_BYTES


def _list_directories(load_id: str) -> list[Path]:
    roots = os.environ["SPARK_LOCAL_DIRS"].split(",")
    return [Path(root, _DIRECTORY_PREFIX + load_id) for root in roots]


def get_directory(load_id: str, partition: int) -> Path:
    """Return the directory of a partition's file. Partitions alternate between the disks."""
    directories = _list_directories(load_id)
    return directories[partition % len(directories)]


def get_location() -> str:
    """Return a name for the scratch space of the current executor."""
    return f"{socket.gethostname()}:{os.environ['SPARK_LOCAL_DIRS']}"


def remove_files(load_id: str) -> str:
    """Remove a load's files from the current executor, and return its location."""
    for directory in _list_directories(load_id):
        shutil.rmtree(directory, ignore_errors=True)
        _remove_abandoned_directories(directory.parent)
    return get_location()


def _remove_abandoned_directories(root: Path) -> None:
    """Remove the files of killed clients, which a Connect server would otherwise keep."""
    for directory in root.glob(f"{_DIRECTORY_PREFIX}*"):
        with contextlib.suppress(OSError):
            if directory.stat().st_mtime < time.time() - _MAX_DIRECTORY_AGE_SECONDS:
                shutil.rmtree(directory)


def write_blocks(blocks: Iterable[StoredBlock], directory: Path, has_weights: bool) -> Path:
    """Write non-empty `blocks` to a new file with a unique name, and return its path."""
    path = directory / uuid.uuid4().hex
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as on_failure, path.open("xb") as file:
            on_failure.callback(path.unlink, missing_ok=True)
            for block in blocks:
                _write_block(block, file, has_weights)
            file.flush()
            on_failure.pop_all()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageError(
            f'the scratch directory "{directory.parent}" of {socket.gethostname()} is full. '
            "The rows need 8 bytes per value there, or 4 for float32 columns; point "
            "spark.local.dir at a larger disk"
        ) from None
    return path


def _write_block(stored: StoredBlock, file: BinaryIO, has_weights: bool) -> None:
    block = stored.remainder if isinstance(stored, PackedBlock) else stored
    arrays: list[NDArray] = [block.values]
    if has_weights:
        arrays.append(block.weights)
    if block.labels is not None:
        arrays.append(block.labels)
    entry_shape = (0, 0)
    if isinstance(block, RaggedBlock):
        arrays += [block.entries.offsets, block.entries.values]
        entry_shape = block.entries.values.shape
    float32_shape = (0, 0)
    if isinstance(stored, PackedBlock):
        arrays += [stored.float32_indices, stored.float32_values]
        float32_shape = stored.float32_values.shape

    header = _Header(
        width=block.width,
        row_count=len(block),
        entry_width=entry_shape[0],
        entry_count=entry_shape[1],
        float32_width=float32_shape[0],
        float32_length=float32_shape[1],
        type_index=_BLOCK_TYPES.index(type(block)),
        has_weights=has_weights,
        has_labels=block.labels is not None,
        has_missing=block.has_missing,
    )
    file.write(_HEADER_FORMAT.pack(*header))
    for array in arrays:
        file.write(np.ascontiguousarray(array).data)
    file.write(bytes(-file.tell() % _PAGE_BYTES))


def _read_headers(file: BinaryIO) -> Iterator[tuple[int, _Header]]:
    """Yield the offset and the header of each block."""
    offset = file.seek(0)
    while header_bytes := file.read(_HEADER_FORMAT.size):
        header = _Header(*_HEADER_FORMAT.unpack(header_bytes))
        yield offset, header
        offset = file.seek(offset + _round_up_to_page(header.block_bytes))


def count_values(file: BinaryIO) -> int:
    """Return the approximate number of values in the file, whatever the types of its columns."""
    return sum(_round_up_to_page(header.widened_bytes) for _, header in _read_headers(file)) // 8


def read_blocks(file: BinaryIO, partition: int) -> Iterator[Block]:
    """Yield the file's blocks. Each is unmapped when its last reference is dropped."""
    for block_index, (offset, header) in enumerate(_read_headers(file)):
        size = header.block_bytes
        mapping = mmap.mmap(file.fileno(), size, offset=offset, access=mmap.ACCESS_READ)
        elements = np.frombuffer(mapping, count=header.element_count, offset=_HEADER_FORMAT.size)
        block = _build_block(header, elements, (partition, block_index))
        if header.float32_width:
            block = unpack_block(_attach_float32_columns(block, header, mapping))
        yield block


def _attach_float32_columns(remainder: Block, header: _Header, mapping: mmap.mmap) -> PackedBlock:
    offset = _HEADER_FORMAT.size + 8 * header.element_count
    indices = np.frombuffer(mapping, np.int64, header.float32_width, offset)
    values = np.frombuffer(mapping, np.float32, offset=offset + indices.nbytes)
    return PackedBlock(remainder, indices, values.reshape(len(indices), header.float32_length))


def _build_block(header: _Header, elements: Array, position: tuple[int, int]) -> Block:
    dense = elements[: header.dense_value_count].reshape(-1, header.row_count)
    values = dense[: header.width]
    weights = dense[header.width] if header.has_weights else get_unit_weights(header.row_count)
    labels = dense[-1] if header.has_labels else None
    block_type = _BLOCK_TYPES[header.type_index]
    if not issubclass(block_type, RaggedBlock):
        return Block(values, weights, labels, header.has_missing, position)

    offsets, entry_values = np.split(elements[header.dense_value_count :], [header.row_count + 1])
    entries = Ragged(
        offsets.view(np.int64), entry_values.reshape(header.entry_width, header.entry_count)
    )
    return block_type(values, weights, labels, header.has_missing, position, entries=entries)
