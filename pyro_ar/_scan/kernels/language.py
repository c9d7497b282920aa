"""The small language in which kernels are written.

A kernel is a Python function that runs once, to *write* its machine code. Arithmetic on a ``Value``
emits an instruction, ``for i in loop(n)`` emits a loop and ``with when(test)`` a branch. Python's
own ``for`` and ``if`` run during that writing, so they unroll and specialise. A list of values is
thus a tile of registers. LLVM gets just that code, and compiles it in a fraction of a second.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

INDEX = ir.IntType(64)
I32 = ir.IntType(32)
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()

writer: contextvars.ContextVar[ir.IRBuilder] = contextvars.ContextVar("writer")


def _operator(whole: str, real: str, swapped: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(self: Any, other: Any) -> "Value":
        operands = unified(other, self) if swapped else unified(self, other)
        if isinstance(element(operands[0].type), ir.IntType):
            return Value(getattr(writer.get(), whole)(*operands))
        # This flag lets LLVM make one instruction of a product and a sum.
        return Value(getattr(writer.get(), real)(*operands, flags=("contract",)))

    return apply


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> "Value":
        operands = unified(self, other)
        if isinstance(element(operands[0].type), ir.IntType):
            return Value(writer.get().icmp_signed(symbol, *operands))
        compare = writer.get().fcmp_unordered if symbol == "!=" else writer.get().fcmp_ordered
        return Value(compare(symbol, *operands))

    return apply


class Value:
    """A number, or a vector of them. Python's numbers and scalars adapt to the other operand."""

    def __init__(self, code: Any) -> None:
        self._code = code

    @property
    def code(self) -> Any:
        return self._code

    @property
    def type(self) -> Any:
        return self._code.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swapped=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", swapped=True)
    __floordiv__ = _operator("udiv", "")  # of whole numbers that are not negative
    __mod__ = _operator("urem", "")
    __and__ = _operator("and_", "")
    __or__ = _operator("or_", "")
    __lshift__ = _operator("shl", "")
    __rshift__ = _operator("ashr", "")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return Value(writer.get().not_(self.code))

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is unknown until the kernel runs; use when or where")

    def __getitem__(self, lane: int) -> "Value":
        return Value(writer.get().extract_element(self.code, I32(lane)))

    def any(self) -> "Value":
        """Whether a test holds in any lane."""
        return Value(writer.get().bitcast(self.code, ir.IntType(self.type.count))) != 0

    def to(self, kind: Any) -> "Value":
        """The same number in another type."""
        return Value(converted(self, kind))

    def viewed_as(self, kind: Any) -> "Value":
        """The same bits, with each lane read as a scalar type."""
        return Value(writer.get().bitcast(self.code, shaped(kind, self.type)))


class Mutable(Value):
    """A value that may change in a loop or a branch, by ``set`` or ``+=``."""

    def __init__(self, start: Any, kind: Any = None) -> None:
        if kind is None:
            kind = start.type if isinstance(start, Value) else INDEX
        self._kind = kind
        builder = writer.get()
        with builder.goto_entry_block():  # from where LLVM moves it into a register
            self._place = builder.alloca(kind)
        self.set(start)

    @property
    def code(self) -> Any:
        return writer.get().load(self._place)

    @property
    def type(self) -> Any:
        return self._kind

    def set(self, value: Any) -> None:
        writer.get().store(converted(value, self._kind), self._place)

    def __iadd__(self, other: Any) -> "Mutable":
        self.set(self + other)
        return self


def loop(*bounds: Any, step: Any = 1) -> Iterator[Value]:
    """Like ``range(stop)`` or ``range(start, stop)``. Python runs the body once."""
    start, stop = (0, *bounds)[-2:]
    index = Mutable(start, INDEX)
    stop = Value(converted(stop, INDEX))
    with _while(lambda: index < stop):
        yield Value(index.code)
        index += step


def backwards(start: Any, stop: Any) -> Iterator[Value]:
    """Like ``reversed(range(start, stop))``."""
    index = Mutable(stop, INDEX)
    with _while(lambda: index > start):
        index += -1
        yield Value(index.code)


def tiles(start: Any, stop: Any, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a range with pieces of falling sizes that end with 1. Each size has its own code."""
    for size in sizes:
        end = stop - (stop - start) % size
        for first in loop(start, end, step=size):
            yield first, size
        start = end


def when(test: Value) -> contextlib.AbstractContextManager[Any]:
    """Run the block only if the test holds."""
    return writer.get().if_then(test.code)


def where(test: Value, yes: Any, no: Any) -> Value:
    """Choose without a branch, lane by lane."""
    return Value(writer.get().select(test.code, *unified(yes, no)))


def in_order() -> None:
    """Keep LLVM from moving loads up past here, which in a tight loop would spill registers."""
    writer.get().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def maximum(a: Any, b: Any) -> Value:
    """The greater, or else ``b``, even if that is NaN."""
    return where(a > b, a, b)


def minimum(a: Any, b: Any) -> Value:
    """The lesser, or else ``b``, even if that is NaN."""
    return where(a < b, a, b)


def ceiling(count: Any, size: Any) -> Any:
    """How many pieces of a size cover a count."""
    return (count + size - 1) // size


def call(name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Call a function of LLVM or of the C library, on bare code."""
    builder = writer.get()
    if name not in builder.module.globals:
        ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(builder.module.globals[name], arguments, **options)


def intrinsic(name: str, *arguments: Any) -> Value:
    """One of LLVM's functions of floats, such as ``sqrt``."""
    operands = unified(*arguments)
    kind = operands[0].type
    return Value(call(f"llvm.{name}.{suffix(kind)}", kind, *operands))


def element(kind: Any) -> Any:
    """The type of one lane."""
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped(scalar: Any, like: Any) -> Any:
    """A type with as many lanes as another."""
    return ir.VectorType(scalar, like.count) if isinstance(like, ir.VectorType) else scalar


def bits(kind: Any) -> int:
    """The width of one lane."""
    return {FLOAT: 32, DOUBLE: 64}.get(element(kind)) or element(kind).width


def suffix(kind: Any) -> str:
    """A float type, as the names of LLVM's functions spell it."""
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{lanes}f{bits(kind)}"


def unified(*operands: Any) -> list[Any]:
    """Their code in one type: a vector's if there is one, or else the widest."""

    def rank(kind: Any) -> tuple[bool, bool, int]:
        return isinstance(kind, ir.VectorType), not isinstance(kind, ir.IntType), bits(kind)

    kinds = [operand.type for operand in operands if isinstance(operand, Value)]
    plain = DOUBLE if isinstance(operands[0], float) else INDEX
    kind = max(kinds, key=rank, default=plain)
    return [converted(operand, kind) for operand in operands]


def converted(value: Any, kind: Any) -> Any:
    """The code of a value or a Python number in a type. A scalar fills every lane."""
    builder = writer.get()
    if isinstance(kind, ir.VectorType) and not isinstance(getattr(value, "type", 0), ir.VectorType):
        empty = ir.Constant(kind, ir.Undefined)
        first = builder.insert_element(empty, converted(value, kind.element), I32(0))
        return builder.shuffle_vector(first, empty, ir.Constant(shaped(I32, kind), None))
    if not isinstance(value, Value):
        return kind(value if isinstance(kind, ir.IntType) else float(value))
    if value.type == kind:
        return value.code
    from_whole = isinstance(element(value.type), ir.IntType)
    wider = bits(kind) > bits(value.type)
    if not isinstance(element(kind), ir.IntType):
        between_floats = builder.fpext if wider else builder.fptrunc
        return (builder.sitofp if from_whole else between_floats)(value.code, kind)
    between_wholes = builder.zext if wider else builder.trunc
    return (between_wholes if from_whole else builder.fptosi)(value.code, kind)


@contextlib.contextmanager
def _while(test: Callable[[], Value]) -> Iterator[None]:
    builder = writer.get()
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(test().code, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head).set_metadata("llvm.loop", _left_as_written(builder.module))
    builder.position_at_end(end)


def _left_as_written(module: Any) -> Any:
    """A mark that keeps LLVM from unrolling or vectorising a loop, which would only cost time."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.disable_nonforced")])
    mark = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    mark.operands = (mark, hint)
    return mark
