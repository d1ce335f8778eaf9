"""Loads and copies at raw pointers, for compiled loops. None of them checks anything.

Each load and copy is written twice: with ctypes, which is what runs under NUMBA_DISABLE_JIT, and as the instruction
that Numba puts in its place. Like the rest of the package, they assume a little-endian machine.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, overload

from diskreplay.compiling import inlined

_BYTE_POINTER = ir.IntType(8).as_pointer()


@inlined
def pointer_to(array: np.ndarray) -> Any:
    """Where an array starts, as a signed integer. Numba would make a float of an unsigned one plus an offset."""
    return np.int64(array.ctypes.data)


def _loader(bits: int) -> Callable[[int], int]:
    """Make a function that loads an integer, however it is aligned. It is unsigned unless it has 64 bits."""

    def load(pointer: int) -> int:
        return int.from_bytes(ctypes.string_at(int(pointer), bits // 8), "little", signed=bits == 64)

    @intrinsic
    def instruction(typing_context: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = builder.load(builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer()), align=1)
            return value if bits == 64 else builder.zext(value, ir.IntType(64))

        return types.int64(types.int64), generate

    overload(load)(lambda pointer: lambda pointer: instruction(pointer))
    return load


load_8, load_16, load_32, load_64 = map(_loader, (8, 16, 32, 64))


def copy_bytes(target: int, source: int, count: int) -> None:
    """Copy between ranges that do not overlap."""
    ctypes.memmove(int(target), int(source), int(count))


def fill_bytes(target: int, value: int, count: int) -> None:
    ctypes.memset(int(target), int(value), int(count))


def prefetch(pointer: int) -> None:
    """Have the processor start loading this memory. It never faults, whatever the pointer."""


@intrinsic
def _prefetch(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], kind)
        for_reading, keep_close, of_data = word(0), word(3), word(1)
        builder.call(instruction, [builder.inttoptr(arguments[0], _BYTE_POINTER), for_reading, keep_close, of_data])

    return types.void(types.int64), generate


@intrinsic
def _memcpy(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(argument, _BYTE_POINTER) for argument in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _memset(typing_context: Any, target: Any, value: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE_POINTER)
        cgutils.memset(builder, pointer, arguments[2], builder.trunc(arguments[1], ir.IntType(8)))

    return types.void(types.int64, types.int64, types.int64), generate


overload(copy_bytes)(lambda target, source, count: lambda target, source, count: _memcpy(target, source, count))
overload(fill_bytes)(lambda target, value, count: lambda target, value, count: _memset(target, value, count))
overload(prefetch)(lambda pointer: lambda pointer: _prefetch(pointer))
