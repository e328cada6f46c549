"""Raw memory access for numba, and compilation that survives a bad disk cache."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba.core import cgutils, types
from numba.extending import intrinsic

Kernel = Callable[..., Any]

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def compiled(signature: str, nogil: bool = False) -> Callable[[Kernel], Kernel]:
    """Compile now, for this signature and never for another."""

    def build(function: Kernel) -> Kernel:
        kernel: Kernel
        try:
            kernel = numba.njit(signature, nogil=nogil, cache=True)(function)
        except Exception:  # No writable folder, a full disk or a torn file. An error in the code is raised again below.
            kernel = numba.njit(signature, nogil=nogil)(function)
        return kernel

    return build


def _operation(signature: Any) -> Callable[[Kernel], Kernel]:
    """Make a function that emits LLVM instructions for two integers callable from compiled code."""

    def define(emit: Kernel) -> Kernel:
        def typed(_context: Any, first: Any, second: Any) -> Any:
            return signature, lambda _target, builder, _signature, arguments: emit(builder, *arguments)

        typed.__name__ = emit.__name__
        operation: Kernel = intrinsic(typed)
        return operation

    return define


def _element(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


@_operation(types.uint64(types.int64, types.int64))
def word_at(builder: Any, address: Any, index: Any) -> Any:
    """Word `index` from an address of any alignment."""
    return builder.load(_element(builder, address, index, _I64), align=1)


@_operation(types.uint64(types.int64, types.int64))
def byte_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.zext(builder.load(_element(builder, address, index, _I8)), _I64)


@_operation(types.void(types.int64, types.int64))
def prefetch(builder: Any, address: Any, offset: Any) -> None:
    """Ask for a cache line. Never faults, whatever the address."""
    pointer = _element(builder, address, offset, _I8)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # To read, into every level, as data.


@_operation(types.void(types.int64, types.int64))
def zero(builder: Any, address: Any, length: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, _I8.as_pointer()), length, 0)
