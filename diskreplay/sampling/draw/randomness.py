"""Random numbers from a NumPy generator inside a compiled loop, which saves a call of NumPy for each batch."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, overload

RandomSource = tuple[int, int]
"""The address of a bit generator's function for doubles, and that of its state."""


def source_of(rng: np.random.Generator) -> RandomSource:
    """It holds for as long as the generator lives, and moves the generator on as `rng.random` would."""
    interface = rng.bit_generator.ctypes
    return ctypes.cast(interface.next_double, ctypes.c_void_p).value or 0, interface.state_address


def next_double(function: int, state: int) -> float:
    """A number from 0 up to 1."""
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(int(function))(int(state))


@intrinsic
def _call(typing_context: Any, function: Any, state: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.IntType(8).as_pointer()
        callee = builder.inttoptr(arguments[0], ir.FunctionType(ir.DoubleType(), [pointer]).as_pointer())
        return builder.call(callee, [builder.inttoptr(arguments[1], pointer)])

    return types.float64(types.int64, types.int64), generate


overload(next_double)(lambda function, state: lambda function, state: _call(function, state))
