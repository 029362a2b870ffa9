"""Calls and atomics, for the pool, the journal and the bridge to Python. Few kernels need any."""

from collections.abc import Sequence

from lanewise.dtypes import BOOL, INT64, DType
from lanewise.jit.memory import Pointer
from lanewise.jit.module import current, target
from lanewise.jit.values import Number, Value, as_value, call_text, emit, type_text, unify


def word_of(pointer: Pointer) -> Value:
    return pointer.address.converted("ptrtoint", INT64)


def _values(arguments: Sequence[Number | Pointer]) -> list[Value]:
    return [a.address if isinstance(a, Pointer) else as_value(a) for a in arguments]


def _call_text(callee: str | Value, returns: str, arguments: Sequence[Number | Pointer]) -> str:
    values = _values(arguments)
    if isinstance(callee, Value):
        return f"call {returns} {callee.name}({', '.join(v.typed for v in values)})"
    if not callee.startswith("llvm.") and callee not in current().imports:
        current().imports.append(callee)
    return call_text(callee, returns, values)


def invoke(callee: str | Value, *arguments: Number | Pointer) -> None:
    """Call an imported function, or one at an address, for its effect."""
    current().emit(_call_text(callee, "void", arguments))


def evaluate(dtype: DType, callee: str | Value, *arguments: Number | Pointer) -> Value:
    """Call an imported function, or one at an address, for its result."""
    return emit(dtype, 1, _call_text(callee, type_text(dtype), arguments))


def checked(operation: str, a: Value, b: Value) -> tuple[Value, Value]:
    """A sum or product, and whether it overflowed."""
    pair = emit(INT64, 1, f"call {{i64, i1}} @llvm.{operation}.with.overflow({a.typed}, {b.typed})")
    parts = (f"extractvalue {{i64, i1}} {pair.name}, {n}" for n in range(2))
    return emit(INT64, 1, next(parts)), emit(BOOL, 1, next(parts))


def parameter(name: str, dtype: DType) -> Value:
    """A parameter of the function being traced."""
    return Value(dtype, 1, f"%{name}", current().open_functions[-1])


def atomic_load(at: Pointer) -> Value:
    return emit(
        at.dtype, 1, f"load atomic {type_text(at.dtype)}, {at.address.typed} acquire, align 8"
    )


def atomic_store(at: Pointer, value: Number) -> None:
    stored = as_value(value, at.dtype).typed
    current().emit(f"store atomic {stored}, {at.address.typed} release, align 8")


def atomic_add(at: Pointer, amount: Number) -> Value:
    """Add, and give the value from before."""
    added = as_value(amount, at.dtype).typed
    return emit(at.dtype, 1, f"atomicrmw add {at.address.typed}, {added} acq_rel")


def compare_and_swap(at: Pointer, expected: Number, new: Number) -> Value:
    """Store `new` if `expected` is there, and tell whether it was."""
    old, new = unify(as_value(expected, at.dtype), new)
    pair = emit(
        at.dtype, 1, f"cmpxchg {at.address.typed}, {old.typed}, {new.typed} acq_rel acquire"
    )
    return emit(at.dtype, 1, f"extractvalue {{{old.type}, i1}} {pair.name}, 0") == old


def pause() -> None:
    """Tell the processor that this is a waiting loop."""
    if target().triple.startswith("x86"):
        invoke("llvm.x86.sse2.pause")
    elif target().triple.startswith(("aarch64", "arm64")):
        current().emit("call void @llvm.aarch64.isb(i32 15)")
