"""The `math` dialect's floating-point functions, as LLVM IR text for any number of lanes.

`single` and `double` hold our own vector code. A lane's result depends on that lane's input alone,
never on the number of lanes. Functions that are exact use LLVM's intrinsics. The others call libm
lane by lane.
"""

import functools

from terrace.backends.cpu.vecmath import double, single
from terrace.backends.cpu.vecmath.body import ARITY, LIBM, Body, Function, lane_by_lane

# By the op's name: the intrinsic's or libm's name.
_INTRINSICS = {"absf": "fabs"} | {
    name: name
    for name in ("ceil", "copysign", "floor", "fma", "round", "roundeven", "sqrt", "trunc")
}

SMALL = 64.0
"""No exponential of an argument up to this comes near overflow."""

NAMES = frozenset({*_INTRINSICS, *LIBM, "rsqrt"})
"""The ops that `define` knows, without their `math.` prefix."""


@functools.cache
def define(
    name: str, element: str, lanes: int, *, libm: bool = False, small: bool = False
) -> Function:
    """`math.<name>` on `lanes` values of `element`, which is `f32` or `f64`.

    `libm=True` asks for libm's results in place of our own, faster ones. `small=True` promises
    that no argument is above `SMALL`, which spares an exponential its test for overflow.
    """
    b = Body(element, lanes)
    b.small = small
    arguments = [f"%x{index}" for index in range(ARITY.get(name, 1))]
    if name in _INTRINSICS:
        result = b.intrinsic(_INTRINSICS[name], *arguments)
    elif name == "rsqrt":
        result = b.op("fdiv", 1.0, b.intrinsic("sqrt", *arguments))
    elif not libm and (own := (single if element == "f32" else double).OWN.get(name)):
        result = own(b, *arguments)
    else:
        return lane_by_lane(name, element, lanes)
    symbol = f"terrace.{name}{'.small' * small}.{b.suffix}"
    parameters = ", ".join(f"{b.type} {argument}" for argument in arguments)
    head = f"define internal {b.type} @{symbol}({parameters}) alwaysinline nounwind {{\nentry:"
    text = "\n  ".join([head, *b.lines, f"ret {b.type} {result}\n}}"])
    return Function(symbol, (*b.needs, text))
