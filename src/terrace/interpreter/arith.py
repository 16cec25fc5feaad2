"""Rules for constants, and for `arith`, `math` and `index`, which work element by element."""

from functools import partial
from typing import Any

import numpy as np

from terrace.dialects import arith, index, math
from terrace.errors import UnsupportedError
from terrace.interpreter import floats, integers
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.values import Function, compute, observed, partly, require_equal, select
from terrace.ir import Operation
from terrace.ir.attributes import Elements, FloatAttr, IntegerAttr, scalar_array
from terrace.ir.types import (
    INDEX,
    BufferType,
    FloatType,
    IntegerType,
    TensorType,
    Type,
    dtype_of,
    element_type,
    width_of,
)


@rule(arith.Constant)
def constant(op: arith.Constant) -> Run:
    if isinstance(op.value, IntegerAttr | FloatAttr):
        return giving(scalar_array(op.value)[()])
    if isinstance(op.value, Elements) and not isinstance(op.result.type, BufferType):
        return giving(op.value.array())
    raise UnsupportedError("holds a kind of constant that cannot be run", fix="use dense<...>")


def scalar_function(name: str, type: Type, op: Operation) -> Function:
    """What the op of this name, without its dialect, computes from values that may be undefined."""
    if name in floats.FUNCTIONS:
        function = floats.FUNCTIONS[name]
        return lambda *operands: compute(function, *operands)
    function, kind = integers.function(name, type), integers.integers(type)
    if name in integers.DIVISIONS:

        def divide(x: Any, y: Any) -> Any:
            return compute(function, x, observed(y))

        return divide

    def shift(x: Any, y: Any) -> Any:
        return partly(function(x, y), kind.unsigned(y) >= kind.width, op)

    chosen = shift if name in integers.SHIFTS else function
    return lambda *operands: compute(chosen, *operands)


def conversion(source: Type, target: Type, op: Operation, *, unsigned: bool = False) -> Function:
    """Convert a number. A float that no integer of the type can hold gives an undefined one."""
    if isinstance(target, FloatType):
        write = partial(floats.rounded, dtype=dtype_of(target))
    elif isinstance(source, FloatType):
        return _truncation(target, op, unsigned=unsigned)
    else:
        write = integers.integers(target).wrap
    if isinstance(source, FloatType):
        return write
    kind = integers.integers(source)
    read = kind.unsigned if unsigned else kind.signed

    def convert(x: Any) -> Any:
        return write(read(x))

    return convert


def _truncation(target: Type, op: Operation, *, unsigned: bool) -> Function:
    kind = integers.integers(target)
    low = 0.0 if unsigned else -(2.0 ** (kind.width - 1))

    def truncate(x: Any) -> Any:
        whole = np.trunc(x.astype(np.float64))
        held = (whole >= low) & (whole < low + 2.0**kind.width)
        bits = np.where(held, whole, 0).astype(np.uint64 if unsigned else np.int64)[()]
        return partly(kind.wrap(bits), ~held, op)

    return truncate


def _elementwise(op: Operation, function: Function) -> Run:
    """Apply a function to the operands, of which those that are tensors must have equal sizes."""
    if isinstance(op.values[0].type, BufferType):
        raise UnsupportedError("converts a memref", fix="load its elements, and convert those")
    tensors = [i for i, value in enumerate(op.operands) if isinstance(value.type, TensorType)]

    def run(_: Frame, *operands: Any) -> Any:
        for other in tensors[1:]:
            require_equal("its operands", operands[tensors[0]].shape, operands[other].shape)
        return function(*operands)

    def run_unchecked(_: Frame, *operands: Any) -> Any:
        return function(*operands)

    return run if len(tensors) > 1 else run_unchecked


def _tainting(op: Operation, function: Function) -> Run:
    """For a function that knows nothing of undefined elements."""
    return _elementwise(op, lambda *operands: compute(function, *operands))


@rule(arith.Elementwise)
def arithmetic(op: Operation) -> Run:
    name = op.name.partition(".")[2]
    if name not in floats.FUNCTIONS and name not in integers.NAMES:
        raise UnsupportedError("cannot be run", fix="expand it first, for example with mlir-opt")
    return _elementwise(op, scalar_function(name, element_type(op.operands[0].type), op))


@rule(arith.Cast, index.Cast)
def cast(op: Operation) -> Run:
    source, target = element_type(op.operands[0].type), element_type(op.values[0].type)
    convert = conversion(source, target, op, unsigned="ui" in op.name or op.name == "index.castu")
    if mode := op.properties.get("roundingmode"):
        return _tainting(op, floats.directed(mode, dtype_of(target)))
    return _tainting(op, convert)


@rule(arith.Bitcast)
def bitcast(op: Operation) -> Run:
    target = element_type(op.values[0].type)
    dtype = dtype_of(target)

    def reinterpret(x: Any) -> Any:
        # An odd width is extended as its signedness says, and that may be what changes.
        bits = x.view(dtype)
        return integers.integers(target).wrap(bits) if isinstance(target, IntegerType) else bits

    return _tainting(op, reinterpret)


@rule(arith.CmpI)
def compare_integers(op: arith.CmpI) -> Run:
    return _tainting(op, integers.comparison(op.predicate, element_type(op.lhs.type)))


@rule(arith.CmpF)
def compare_floats(op: arith.CmpF) -> Run:
    return _tainting(op, floats.comparison(op.predicate))


@rule(arith.Select)
def choose(op: arith.Select) -> Run:
    def choose_scalars(_: Frame, condition: Any, if_true: Any, if_false: Any) -> Any:
        if isinstance(condition, np.bool_) and not isinstance(if_true, np.ndarray):
            return if_true if condition else if_false
        return select(condition, if_true, if_false)  # Some are lanes, or undefined.

    def choose_whole(_: Frame, condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    if element_type(op.result.type) is op.result.type:
        return choose_scalars
    if element_type(op.condition.type) is op.condition.type:
        return choose_whole
    return _elementwise(op, select)


def _several(op: Operation, *functions: Function) -> Run:
    """For an op with one result for each function."""

    def run(*operands: Any) -> list[Any]:
        return [compute(function, *operands) for function in functions]

    return _elementwise(op, run)


@rule(arith.AddUIExtended)
def add_with_carry(op: arith.AddUIExtended) -> Run:
    type = element_type(op.lhs.type)
    add, is_below = integers.function("addi", type), integers.comparison("ult", type)

    def carry(x: Any, y: Any) -> Any:
        return is_below(add(x, y), x)

    return _several(op, add, carry)


@rule(arith.ExtendedProduct)
def full_product(op: arith.ExtendedProduct) -> Run:
    element = element_type(op.lhs.type)
    kind = integers.integers(element)
    read = kind.signed if type(op) is arith.MulSIExtended else kind.unsigned

    def high(x: Any, y: Any) -> Any:
        product = np.asarray(read(x)).astype(object) * np.asarray(read(y)).astype(object)
        return kind.wrap(np.array((product >> kind.width) % 2**64, np.uint64)[()])

    return _several(op, integers.function("muli", element), high)


@rule(math.SinCos)
def sine_and_cosine(op: math.SinCos) -> Run:
    return _several(op, floats.FUNCTIONS["sin"], floats.FUNCTIONS["cos"])


def _full_name(kind: str, type: Type) -> str:
    """The `arith` op that `index`, an atomic or a reduction calls `add`, `maxs` and so on."""
    if kind in floats.FUNCTIONS or kind in integers.NAMES:
        return kind
    return kind + ("f" if isinstance(type, FloatType) else "i")


def combiner(kind: str, type: Type, op: Operation) -> Function:
    name = _full_name(kind, type)
    if name not in (floats.FUNCTIONS if isinstance(type, FloatType) else integers.NAMES):
        raise UnsupportedError(f"cannot combine values of type {type} by <{kind}>")
    return scalar_function(name, type, op)


def identity(kind: str, type: Type) -> Any:
    """What a reduction of nothing gives."""
    name = _full_name(kind, type)
    if isinstance(type, FloatType):
        numbers = {"addf": 0.0, "mulf": 1.0, "maximumf": -np.inf, "minimumf": np.inf}
        return dtype_of(type).type(numbers.get(name, np.nan))
    sign = 1 << integers.integers(type).width - 1
    bits = {"muli": 1, "andi": -1, "minui": -1, "maxsi": sign, "minsi": sign - 1}
    return integers.integers(type).wrap(np.uint64(bits.get(name, 0) % 2**64))


@rule(index.Binary)
def index_arithmetic(op: index.Binary) -> Run:
    return _elementwise(op, combiner(op.name.partition(".")[2], INDEX, op))


@rule(index.Cmp)
def compare_indices(op: index.Cmp) -> Run:
    return _tainting(op, integers.comparison(op.pred, INDEX))


@rule(index.Constant, index.BoolConstant, index.SizeOf)
def index_constant(op: Operation) -> Run:
    number = width_of(INDEX) if isinstance(op, index.SizeOf) else op.properties["value"]
    return giving(dtype_of(op.values[0].type).type(number))
