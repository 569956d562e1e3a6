"""Compilation of kernels: one signature each, on first use, cached on disk where possible."""

import contextlib
import functools
import importlib.resources
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numba
import numpy as np
from numba import types

from spark_em.core.arrays import Array

FLOAT = types.float64
INTEGER = types.int64
UNSIGNED = types.uint64
BOOLEAN = types.boolean

#: Numba checks a signed index for wraparound. Adding these to an unsigned index keeps it unsigned.
UNSIGNED_1 = np.uint64(1)
UNSIGNED_2 = np.uint64(2)
UNSIGNED_3 = np.uint64(3)

#: The number of float64 values in a 64-byte cache line.
CACHE_LINE_VALUES = 8
_CACHE_LINE_BYTES = 8 * CACHE_LINE_VALUES

#: Kernels are serial and release the GIL: threads or Spark tasks run one block each.
_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy"}
#: Python never calls a subroutine, so its wrappers need not be compiled.
_SUBROUTINE_OPTIONS = _KERNEL_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_COMPILATION_LOCK = threading.Lock()


@dataclass(frozen=True)
class ArrayArgument:
    """The type of an array in a kernel's signature."""

    layout: ClassVar[str] = "C"
    is_readonly: ClassVar[bool] = True

    ndim: int
    dtype: types.Type = FLOAT

    def to_numba_type(self) -> types.Array:
        return types.Array(self.dtype, self.ndim, self.layout, readonly=self.is_readonly)


class Input(ArrayArgument):
    """A C-contiguous input. It is read-only, so that mapped and writable arrays share a kernel."""


class StridedInput(ArrayArgument):
    """A read-only input with any strides."""

    layout = "A"


class Output(ArrayArgument):
    """A C-contiguous, writable array."""

    is_readonly = False


def compile_kernel[**Arguments, Result](
    *signature: ArrayArgument | types.Type,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that compiles a function for `signature` when Python first calls it."""

    def decorate_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        dispatcher: Callable[Arguments, Result] | None = None

        @functools.wraps(function)
        def call_kernel(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            nonlocal dispatcher
            if dispatcher is None:
                with _COMPILATION_LOCK:
                    if dispatcher is None:
                        dispatcher = _build_dispatcher(function, signature)
            return dispatcher(*args, **kwargs)

        return call_kernel

    return decorate_function


def compile_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` into the body of each kernel that calls it."""
    return cast(Function, numba.njit(forceinline=True, **_SUBROUTINE_OPTIONS)(function))


def compile_without_allocation[Function: Callable[..., object]](function: Function) -> Function:
    """Like `compile_inline`, for a function that creates no array and so counts no references.

    Each count is an atomic instruction, which Numba does not always remove from a branching loop.
    """
    return cast(Function, numba.njit(forceinline=True, _nrt=False, **_SUBROUTINE_OPTIONS)(function))


def compile_subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` for kernels to call, where inlining every call would slow compilation."""
    return cast(Function, numba.njit(**_SUBROUTINE_OPTIONS)(function))


@functools.cache
def _compute_source_digest() -> str:
    files = importlib.resources.files(__package__).iterdir()
    sources = sorted(file.read_bytes() for file in files if file.name.endswith(".py"))
    return f"{zlib.crc32(b''.join(sources)):08x}"


def _build_dispatcher[**Arguments, Result](
    function: Callable[Arguments, Result], signature: Sequence[ArrayArgument | types.Type]
) -> Callable[Arguments, Result]:
    # Numba detects a change to the kernel's file, but not to functions that it calls in other
    # files. The qualified name is the cache key, so make it depend on every file of the package.
    function.__qualname__ = f"{function.__name__}_{_compute_source_digest()}"
    dispatcher = numba.njit(**_KERNEL_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # There is no writable cache directory.
        dispatcher.enable_caching()
    argument_types = tuple(
        argument.to_numba_type() if isinstance(argument, ArrayArgument) else argument
        for argument in signature
    )
    dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    return dispatcher


@compile_inline
def allocate_scratch(row_count: int, column_count: int) -> Array:
    """Return an uninitialized matrix that starts on a cache line: a split load costs double."""
    buffer = np.empty(row_count * column_count + CACHE_LINE_VALUES)
    start = (-np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES) // 8
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)
