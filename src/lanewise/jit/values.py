"""Scalars and vectors inside a kernel. Using an operator on them emits an instruction."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lanewise.dtypes import ADDRESS, BOOL, FLOAT32, INT32, DType
from lanewise.jit.module import Definition, current, target


def type_text(dtype: DType, lanes: int = 1) -> str:
    if dtype.is_float:
        scalar = {16: "half", 32: "float", 64: "double"}[dtype.bits]
    else:
        scalar = "ptr" if dtype is ADDRESS else f"i{dtype.bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _fenced(x: Value) -> Value:
    """Hides where a Helium vector of floats comes from, by averaging its bits with themselves.

    LLVM 22 gets NaN wrong when it compares one with a scalar or with itself, and aborts when it
    converts a doubled one to integers. Its own `arithmetic.fence` aborts among predicated code.
    """
    if x.lanes == 1 or x.dtype is not FLOAT32 or not target().has("mve"):
        return x
    if x.lanes > 4:
        return shuffle(_fenced(x[: x.lanes // 2]), _fenced(x[x.lanes // 2 :]), range(x.lanes))
    bits = shuffle(x, x, range(4)).view(INT32)
    same = call("llvm.arm.mve.vhadd", INT32, 4, bits, bits, constant(0, INT32))
    return same.view(FLOAT32)[: x.lanes]


def _binary(
    signed: str, unsigned: str, floating: str, *, swap: bool = False
) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        opcode = floating if a.dtype.is_float else signed if a.dtype.kind == "int" else unsigned
        if not opcode:
            raise TypeError(f"{signed or floating} is not defined on {a.dtype}")
        if "fcmp" in opcode:
            a, b = a if opcode.endswith(("eq", "ne")) else _fenced(a), _fenced(b)
        dtype = BOOL if "cmp" in opcode else a.dtype
        return emit(dtype, a.lanes, f"{opcode} {a.typed}, {b.name}")

    return method


class Value:
    """A run-time scalar (one lane) or vector.

    Python numbers and scalars mix with vectors, but two dtypes never mix: use `astype`.
    Integers wrap. `//` and `%` truncate, and the caller rules out a zero divisor.
    """

    __slots__ = ("_name", "_owner", "dtype", "lanes")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, dtype: DType, lanes: int, name: str, owner: Definition | None) -> None:
        self.dtype, self.lanes, self._name, self._owner = dtype, lanes, name, owner

    @property
    def name(self) -> str:
        if self._owner is not None and self._owner is not (here := current().open_functions[-1]):
            here.capture(self._name, self.type, self.dtype.itemsize * self.lanes)
        return self._name

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while tracing: use `when` or `where`")

    __add__ = __radd__ = _binary("add", "add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "mul", "fmul")
    __and__ = __rand__ = _binary("and", "and", "")
    __or__ = __ror__ = _binary("or", "or", "")
    __xor__ = __rxor__ = _binary("xor", "xor", "")
    __sub__ = _binary("sub", "sub", "fsub")
    __rsub__ = _binary("sub", "sub", "fsub", swap=True)
    __truediv__ = _binary("", "", "fdiv")
    __rtruediv__ = _binary("", "", "fdiv", swap=True)
    __floordiv__ = _binary("sdiv", "udiv", "")
    __rfloordiv__ = _binary("sdiv", "udiv", "", swap=True)
    __mod__ = _binary("srem", "urem", "frem")
    __rmod__ = _binary("srem", "urem", "frem", swap=True)
    __lshift__ = _binary("shl", "shl", "")
    __rlshift__ = _binary("shl", "shl", "", swap=True)
    __rshift__ = _binary("ashr", "lshr", "")
    __rrshift__ = _binary("ashr", "lshr", "", swap=True)
    __lt__ = _binary("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _binary("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _binary("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _binary("icmp sge", "icmp uge", "fcmp oge")
    __eq__: Callable[[Value, Number], Value] = _binary("icmp eq", "icmp eq", "fcmp oeq")  # type: ignore[assignment]
    __ne__: Callable[[Value, Number], Value] = _binary("icmp ne", "icmp ne", "fcmp une")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self._like(f"fneg {self.typed}") if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return intrinsic("fabs", self)
        return where(self < 0, -self, self)

    def _like(self, instruction: str) -> Value:
        return emit(self.dtype, self.lanes, instruction)

    def astype(self, dtype: DType, *, saturate: bool = False) -> Value:
        """Convert to `dtype.compute`. Floats truncate to integers, and integers wrap.

        A float outside the integer's range gives an arbitrary value unless `saturate` is set.
        """
        old, new = self.dtype, dtype.compute
        if new is old:
            return self
        if new is BOOL:
            return self != 0
        sign = "s" if (new if old.is_float else old).kind == "int" else "u"
        if old.is_float and not new.is_float:
            real = _fenced(self)
            if saturate:
                return call(f"llvm.fpto{sign}i.sat", new, self.lanes, real)
            converted = real.converted(f"fpto{sign}i", new)
            return converted._like(f"freeze {converted.typed}")
        if old.is_float:
            return self.converted("fpext" if new.bits > old.bits else "fptrunc", new)
        if new.is_float:
            return self.converted(f"{sign}itofp", new)
        if new.bits > old.bits:
            return self.converted("sext" if sign == "s" else "zext", new)
        return self.converted("trunc" if new.bits < old.bits else "bitcast", new)

    def converted(self, opcode: str, dtype: DType) -> Value:
        return emit(dtype, self.lanes, f"{opcode} {self.typed} to {type_text(dtype, self.lanes)}")

    def view(self, dtype: DType) -> Value:
        """The same bits as `dtype`, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return emit(dtype, lanes, f"bitcast {self.typed} to {type_text(dtype, lanes)}")

    def broadcast(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes do not mix with {lanes}")
        vector = type_text(self.dtype, lanes)
        first = emit(self.dtype, lanes, f"insertelement {vector} poison, {self.typed}, i32 0")
        order = f"<{lanes} x i32> zeroinitializer"
        return first._like(f"shufflevector {first.typed}, {vector} poison, {order}")

    def __getitem__(self, lane: Int | slice) -> Value:
        """One lane, or a static slice of the lanes."""
        if isinstance(lane, slice):
            return shuffle(self, self, range(self.lanes)[lane])
        if self.lanes == 1:
            return self
        if self.dtype is BOOL and isinstance(lane, Value):  # LLVM aborts on this for Helium
            chosen = self & (constant(range(self.lanes), lane.dtype) == lane)
            return call("llvm.vector.reduce.or", BOOL, 1, chosen)
        return emit(self.dtype, 1, f"extractelement {self.typed}, {as_value(lane).typed}")


Number: TypeAlias = Value | int | float
Int: TypeAlias = Value | int


def emit(dtype: DType, lanes: int, instruction: str) -> Value:
    module = current()
    name = module.fresh("%v")
    module.emit(f"{name} = {instruction}")
    return Value(dtype, lanes, name, module.open_functions[-1])


def _literal(number: Any, dtype: DType) -> str:
    if dtype is ADDRESS:
        return "null"
    if not dtype.is_float:
        if int(number) != number:
            raise TypeError(f"{number} is not a value of {dtype}")
        return str(int(number) & ((1 << dtype.bits) - 1))
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number) if dtype is FLOAT32 else number)
    return "0x" + struct.pack(">d", rounded).hex()


def constant(number: float | Sequence[float], dtype: DType, lanes: int = 1) -> Value:
    """One number in every lane, or a sequence of them with one for each lane."""
    dtype, scalar = dtype.compute, type_text(dtype.compute)
    if isinstance(number, Sequence):
        if len(number) == 1:
            return constant(number[0], dtype)
        items = ", ".join(f"{scalar} {_literal(n, dtype)}" for n in number)
        return Value(dtype, len(number), f"<{items}>", None)
    text = _literal(number, dtype)
    return Value(dtype, lanes, text if lanes == 1 else f"splat ({scalar} {text})", None)


def as_value(number: Number, dtype: DType | None = None) -> Value:
    """`number` itself, or a constant of `dtype` (by default, the index type)."""
    if isinstance(number, Value):
        return number
    return constant(number, dtype or (BOOL if isinstance(number, bool) else target().index))


def unify(*operands: Number, lanes: int = 1) -> list[Value]:
    """The operands with one dtype and one lane count."""
    values = [v for v in operands if isinstance(v, Value)] or [as_value(operands[0])]
    dtype, lanes = values[0].dtype, max(lanes, *(v.lanes for v in values))
    if any(v.dtype is not dtype for v in values):
        raise TypeError(f"cannot mix {[v.dtype for v in values]}")
    return [
        v.broadcast(lanes) if isinstance(v, Value) else constant(v, dtype, lanes) for v in operands
    ]


def where(condition: Value | bool, if_true: Number, if_false: Number) -> Value:
    """Choose lane by lane. Two Python numbers are taken as indices."""
    condition = as_value(condition)
    a, b = unify(if_true, if_false, lanes=condition.lanes)
    return emit(a.dtype, a.lanes, f"select {condition.typed}, {a.typed}, {b.typed}")


def shuffle(a: Value, b: Value, order: Sequence[int]) -> Value:
    """The listed lanes of `a` followed by `b`."""
    if len(order) == 1:
        return (a, b)[order[0] // a.lanes][order[0] % a.lanes]
    if a.lanes == 1:
        pair = a.broadcast(2)
        pair = emit(a.dtype, 2, f"insertelement {pair.typed}, {b.typed}, i32 1")
        return shuffle(pair, pair, order)
    lanes = ", ".join(f"i32 {lane}" for lane in order)
    mask = f"<{len(order)} x i32> <{lanes}>"
    return emit(a.dtype, len(order), f"shufflevector {a.typed}, {b.typed}, {mask}")


def call_text(name: str, returns: str, arguments: Sequence[Value]) -> str:
    """Declare a function, and give the instruction that calls it."""
    if not name.startswith("llvm."):  # LLVM's parser declares and overloads intrinsics itself
        types = ", ".join(argument.type for argument in arguments)
        current().declarations[name] = f"declare {returns} @{name}({types})"
    return f"call {returns} @{name}({', '.join(a.typed for a in arguments)})"


def call(name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
    """Call an LLVM intrinsic (without its type suffixes) or an imported function."""
    return emit(dtype, lanes, call_text(name, type_text(dtype, lanes), arguments))


def intrinsic(name: str, *operands: Number) -> Value:
    """Call an LLVM intrinsic whose operands and result share one type."""
    values = unify(*operands)
    return call(f"llvm.{name}", values[0].dtype, values[0].lanes, *values)
