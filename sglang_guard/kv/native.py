"""What numba cannot say by itself: raw pointers, prefetches and stores that bypass the cache, as portable LLVM IR."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sglang_guard.kv.reference import BLOCK_WORDS, KEYS

Kernel = Callable[..., Any]

LINE_BYTES = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LINE = ir.VectorType(_I64, LINE_BYTES // 8)


def compiled(signature: str, nogil: bool = False) -> Callable[[Kernel], Kernel]:
    """Compile now, for this signature and never for another.

    numba's cache watches only the function's own file: after editing this one, touch cpu.py.
    """

    def build(function: Kernel) -> Kernel:
        kernel: Kernel
        try:
            kernel = numba.njit(signature, nogil=nogil, cache=True)(function)
        except Exception:  # No writable folder, a full disk or a torn file. An error in the code is raised again below.
            kernel = numba.njit(signature, nogil=nogil)(function)
        return kernel

    return build


def _operation(result: Any) -> Callable[[Kernel], Kernel]:
    """Make `emit(builder, *integers)` callable from compiled code, without its first argument."""

    def define(emit: Kernel) -> Kernel:
        def typed(_context: Any, *integers: Any) -> Any:
            return result(*[types.int64] * len(integers)), lambda _target, builder, _types, got: emit(builder, *got)

        vars(typed)["__signature__"] = inspect.signature(emit)
        operation: Kernel = intrinsic(typed)
        return operation

    return define


def _element(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@_operation(types.uint64)
def word_at(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _I64.as_pointer()), align=1)


@_operation(types.uint64)
def byte_at(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(builder.inttoptr(address, _I8.as_pointer())), _I64)


@_operation(types.UniTuple(types.uint64, 3))
def sum_lines(builder: Any, address: Any, lines: Any, ahead: Any) -> Any:
    """Both NH sums and the XOR of a block's first lines. Each step prefetches a line of `ahead`, which cannot fault.

    The compiler does not vectorise a loop that prefetches, and a burst of prefetches before the loop stalls it.
    """
    keys = cgutils.global_constant(builder, "keys", ir.ArrayType(_I64, 2 * BLOCK_WORDS)(KEYS[0] + KEYS[1]))
    keys.align = LINE_BYTES
    keys = builder.bitcast(keys, _LINE.as_pointer())
    *lanes, bits = (cgutils.alloca_once_value(builder, _LINE(None)) for _ in range(3))
    with cgutils.for_range(builder, lines) as loop:
        coming = _element(builder, ahead, loop.index, _LINE)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), coming, _I32(0), _I32(3), _I32(1))  # Read, keep, data.
        words = builder.load(_element(builder, address, loop.index, _LINE), align=1)
        for number, lane in enumerate(lanes):
            key = builder.gep(keys, [builder.add(loop.index, _I64(number * BLOCK_WORDS // _LINE.count))])
            keyed = builder.add(words, builder.load(key))
            product = builder.mul(builder.and_(keyed, _LINE(0xFFFFFFFF)), builder.lshr(keyed, _LINE(32)))
            builder.store(builder.add(builder.load(lane), product), lane)
        builder.store(builder.xor(builder.load(bits), words), bits)
    sums = [
        _call(builder, f"llvm.vector.reduce.{how}.v{_LINE.count}i64", _I64, builder.load(vector))
        for how, vector in zip(("add", "add", "xor"), (*lanes, bits), strict=True)
    ]
    return cgutils.pack_array(builder, sums)


@_operation(types.void)
def zero(builder: Any, address: Any, length: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, _I8.as_pointer()), length, 0)


@_operation(types.void)
def zero_line(builder: Any, address: Any) -> None:
    """Zero an aligned line without reading it into the cache. Others may not see that before a fence()."""
    store = builder.store(_LINE(None), builder.inttoptr(address, _LINE.as_pointer()), align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_operation(types.void)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")
