"""The state of the analysis of one function: where each tensor seen so far lives."""

from terrace.ir import AnyValue, Use
from terrace.ir.types import RankedTensorType
from terrace.transforms.bufferize.body import Body
from terrace.transforms.bufferize.conflicts import Conflicts
from terrace.transforms.bufferize.model import Access, Kind, Scalar
from terrace.transforms.bufferize.needs import Needs
from terrace.transforms.bufferize.options import Options
from terrace.transforms.bufferize.places import Place, Storages
from terrace.transforms.bufferize.plan import Conflict, FunctionPlan, Relocation

NOT_OURS = Kind.READ_ONLY | Kind.PART | Kind.FOREIGN
"""A buffer of none of these kinds is a whole allocation, or a whole writable argument."""


class Placement:
    def __init__(self, body: Body, options: Options, is_entry: bool) -> None:
        self.plan = FunctionPlan(body)
        self.body, self.options, self.is_entry = body, options, is_entry
        name = body.owner.properties.get("sym_name")
        self.always_copies = options.copy_before_write or name in options.no_analysis_func_filter
        self.needs = Needs(body)
        self.conflicts = Conflicts(self.plan, self.needs)
        self.storages = Storages()
        self.places, self.undefined = self.plan.places, self.plan.undefined
        self.moved: dict[Use, Place] = {}
        """The operands that are not where their values are."""
        self.filled: dict[AnyValue, Scalar] = {}

    def operand(self, use: Use) -> Place:
        """Where the op finds an operand, after any decision about it."""
        return self.moved.get(use) or self.places[use.value]

    def define(self, value: AnyValue, place: Place) -> None:
        self.places[value] = place
        place.aliases.values.append(value)
        if value in self.needs.readers and value not in self.undefined:
            place.aliases.live.append(value)

    def relocate(self, use: Use, conflict: Conflict, writer: Use | None = None) -> None:
        """Give an operand a new buffer, with its old elements only if somebody needs them."""
        needed = use in self.needs.of_use or writer in self.needs.of_use
        if not needed or use.value in self.undefined:
            relocation = Relocation("undefined", conflict)
        elif use.value in self.filled and not self.always_copies:
            relocation = Relocation("refill", conflict, self.filled[use.value])
        else:
            relocation = Relocation("copy", conflict, writer=writer)
        self.plan.relocations[use] = relocation
        self.moved[use] = self.storages.new(self.body.position[use.op])

    def target(self, use: Use, access: Access) -> Place:
        """The part of an operand's place that an access touches."""
        place, extents = self.operand(use), self.body.extents
        if access.part is None or (box := extents.box(access.part)) == extents.whole(use.value):
            return place
        return place.slice(box)

    def stays(self, use: Use, argument: AnyValue) -> bool:
        """Whether an operand is just the buffer that a carried tensor had at the trip's start."""
        place, start, shaped = self.operand(use), self.places[argument], use.value.type
        if shaped is argument.type and isinstance(shaped, RankedTensorType) and shaped.is_static:
            return place.elements == start.elements
        return place == start
