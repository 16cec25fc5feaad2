"""What Python and native code both know of a call. `emit.boundary` describes the whole of it."""

from terrace import limits
from terrace.ir.types import ShapedType, Type, UnrankedMemRefType

ENTRY = "terrace_entry"

MAX_RANK = limits.UNRANKED_RANK
"""Of an unranked buffer."""

# NumPy's C interface fixes these words of an array object, which follow those of any object.
ARRAY_DATA, ARRAY_RANK, ARRAY_SIZES, ARRAY_STRIDES = (
    object.__basicsize__ // 8 + n for n in range(4)
)

TAKEN = 1
"""In place of a result's allocation: the result fills the array that was offered for it."""


def dimensions(type: Type) -> int:
    """How many sizes, and how many strides, the description of such a value has."""
    if isinstance(type, UnrankedMemRefType):
        return MAX_RANK
    return type.rank if isinstance(type, ShapedType) else 0


def description_words(type: Type) -> int:
    return 3 + 2 * dimensions(type)
