"""Operations that numba lacks, as portable LLVM IR: raw pointers, prefetches and stores that bypass the cache."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic

from sglang_guard.kv.reference import BLOCK_WORDS, KEYS

Function = TypeVar("Function", bound=Callable[..., object])
# Python code that emits an operation's instructions, given a builder and a value for each argument.
Emitter = Callable[..., ir.Value | None]
# The operation as compiled code calls it. The result's type is the numba type given to _operation().
Operation = Callable[..., Any]

LINE_BYTES = 64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LINE = ir.VectorType(_I64, LINE_BYTES // 8)


def compiled(signature: str, nogil: bool = False) -> Callable[[Function], Function]:
    """Compile now, for this signature and never for another.

    numba's cache watches only the function's own file: after editing this one, touch cpu.py.
    """

    def build(function: Function) -> Function:
        kernel: Function
        try:
            kernel = numba.njit(signature, nogil=nogil, cache=True)(function)
        except Exception:
            # The cache may have no writable folder, a full disk or a torn file. An error in the code recurs here.
            kernel = numba.njit(signature, nogil=nogil)(function)
        return kernel

    return build


def _operation(result: types.Type) -> Callable[[Emitter], Operation]:
    """Make `emit(builder, *integers)` callable from compiled code, without its first argument."""

    def define(emit: Emitter) -> Operation:
        def typed(_context: object, *integers: types.Type) -> tuple[Signature, Emitter]:
            return result(*[types.int64] * len(integers)), lambda _target, builder, _types, got: emit(builder, *got)

        vars(typed)["__signature__"] = inspect.signature(emit)
        operation: Operation = intrinsic(typed)
        return operation

    return define


def _element(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    for_reading, into_every_cache, as_data = _I32(0), _I32(3), _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_every_cache, as_data)


@_operation(types.void)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start to load a cache line. A bad address does not fault."""
    _prefetch(builder, builder.inttoptr(address, _LINE.as_pointer()))


@_operation(types.void)
def set_word(builder: ir.IRBuilder, address: ir.Value, word: ir.Value) -> None:
    builder.store(word, builder.inttoptr(address, _I64.as_pointer()), align=1)


@_operation(types.uint64)
def word_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(builder.inttoptr(address, _I64.as_pointer()), align=1)


@_operation(types.uint64)
def byte_at(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.zext(builder.load(builder.inttoptr(address, _I8.as_pointer())), _I64)


@_operation(types.UniTuple(types.uint64, 3))
def sum_lines(builder: ir.IRBuilder, address: ir.Value, lines: ir.Value, ahead: ir.Value) -> ir.Value:
    """Both NH sums and the XOR of a block's first lines. Each step prefetches a line of `ahead`, which cannot fault.

    The compiler does not vectorise a loop that prefetches, and a burst of prefetches before the loop stalls it.
    """
    keys = cgutils.global_constant(builder, "keys", ir.ArrayType(_I64, 2 * BLOCK_WORDS)(KEYS[0] + KEYS[1]))
    keys.align = LINE_BYTES
    keys = builder.bitcast(keys, _LINE.as_pointer())
    *lanes, bits = (cgutils.alloca_once_value(builder, _LINE(None)) for _ in range(3))
    with cgutils.for_range(builder, lines) as loop:
        _prefetch(builder, _element(builder, ahead, loop.index, _LINE))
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
def zero(builder: ir.IRBuilder, address: ir.Value, length: ir.Value) -> None:
    cgutils.memset(builder, builder.inttoptr(address, _I8.as_pointer()), length, 0)


@_operation(types.void)
def zero_line(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Zero an aligned line without reading it into the cache. Other cores may not see it before a fence()."""
    store = builder.store(_LINE(None), builder.inttoptr(address, _LINE.as_pointer()), align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_operation(types.void)
def fence(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")
