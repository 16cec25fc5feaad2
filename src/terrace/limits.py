"""The limits on a program, which `docs/reliability.md` states. Each is far above any model's needs.

Past most of them a program is refused. Past those on folding, it computes the value when it runs.
"""

REGION_DEPTH = 100
ATTRIBUTE_DEPTH = 32
"""Of types and attributes inside each other, with their aliases spelled out."""
ALIAS_GROWTH = 100
"""How many times longer a text may get when its aliases are spelled out."""
AFFINE_OPERATORS = 200
"""In one expression. Expressions are trees that are walked recursively."""
NUMBER_DIGITS = 2000
CONSTANT_RANK = 64
"""Of what can be read and printed, as opposed to compiled. It is NumPy's."""

RANK = 32
"""NumPy has 64 dimensions, and tiles and the interpreter's lanes need some of their own."""
UNRANKED_RANK = 8
"""Native code passes an unranked value's sizes and strides in this many registers each."""
ELEMENTS = 2**48
"""In one tensor or buffer. Address arithmetic is proved free of overflow from this."""
VECTOR_ELEMENTS = 65536
CPU_VECTOR_ELEMENTS = 4096
"""LLVM's time grows with the square of a vector's size."""
INTERPRETED_CALLS = 10_000
"""Inside each other. In native code the stack decides."""
PTX_VARIABLE_BYTES = 1 << 28
PIPELINED_OPS = 100_000
"""That given schedules may add to a nest of loops. Past it, the outer loops stay as they are."""

FOLDED_ELEMENTS = 1 << 18
"""A result larger than every input is folded only up to this size."""
FOLDED_REDUCTION = 1 << 10
"""Longer reductions take the interpreter longer than they take to run many times."""
STORED_SPLAT = 1 << 22
"""A constant tensor of one value with more elements than this is filled in when it is needed."""
