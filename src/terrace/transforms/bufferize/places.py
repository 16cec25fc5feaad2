"""Where tensors will live: storages, places in them, and whether two places can overlap.

A storage is an allocation, an argument or a constant; or it stands for one of several other places
(a run-time choice), or for one place under another shape. Storages that could ever be the same
memory share an alias set, and only those are compared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from terrace.ir import AnyValue
from terrace.ir.types import RankedTensorType
from terrace.transforms.bufferize.extents import Box, contains, disjoint
from terrace.transforms.bufferize.model import Kind

_MOST_HULLS = 4
"""How many of the boxes that a place was sliced from it remembers."""
_MOST_STEPS = 64
"""A longer search through choices gives up, and answers that the places may overlap."""


class AliasSet:
    """A node of a union-find forest. Only a root's fields count."""

    __slots__ = ("escape", "live", "merged", "values")

    def __init__(self) -> None:
        self.merged: AliasSet | None = None
        self.values: list[AnyValue] = []
        self.live: list[AnyValue] = []
        """The values whose elements may still be read. Dead ones are dropped as they are met."""
        self.escape: AnyValue | None = None
        """A value that was handed out as a memref."""

    def root(self) -> "AliasSet":
        found = self
        while found.merged:
            found = found.merged
        return found

    def join(self, other: "AliasSet") -> None:
        small, large = sorted((self.root(), other.root()), key=lambda each: len(each.values))
        if small is not large:
            small.merged = large
            large.values += small.values
            large.live += small.live
            large.escape = large.escape or small.escape


@dataclass(eq=False, slots=True)
class Storage:
    serial: int
    born: int
    """The position at which the oldest memory that it may be came to exist."""
    kind: Kind
    aliases: AliasSet
    parents: Sequence["Place"] = ()
    is_reshape: bool = False
    loop: object = None
    """The loop that it comes from, if it may be any older storage of its alias set."""
    exclusive: bool = False
    """It overlaps nothing else that comes from the same loop."""
    written: bool = False


class Place(NamedTuple):
    """A box of a storage, or all of it."""

    storage: Storage
    box: Box | None = None
    axes: tuple[int, ...] = ()
    """With a box, the axis of the storage for each axis of the tensor."""
    hulls: tuple[Box, ...] = ()
    """Boxes that it was sliced from, and so lies in whatever its offsets are."""

    @property
    def kind(self) -> Kind:
        return self.storage.kind if self.box is None else self.storage.kind | Kind.PART

    @property
    def aliases(self) -> AliasSet:
        return self.storage.aliases.root()

    @property
    def elements(self) -> tuple[Storage, Box | None]:
        """Equal for places with the same elements in the same row-major order."""
        if self.box is None and self.storage.is_reshape:
            parent = self.storage.parents[0]
            return parent.storage, parent.box
        return self.storage, self.box

    def locate(self, part: Box) -> Box:
        """A box of the tensor as a box of the storage."""
        if self.box is None:
            return part
        ranges = list(self.box)
        for axis, inner in zip(self.axes, part, strict=True):
            ranges[axis] = ranges[axis].part(inner)
        return tuple(ranges)

    def slice(self, part: Box, kept: Iterable[int] = ()) -> "Place":
        if self.box is None:
            return Place(self.storage, part, tuple(kept))
        axes, hulls = tuple(self.axes[axis] for axis in kept), (*self.hulls, self.box)
        return Place(self.storage, self.locate(part), axes, hulls[:_MOST_HULLS])

    def mark_written(self) -> None:
        pending = [self.storage]
        for storage in pending:
            if not storage.written:
                storage.written = True
                pending += (parent.storage for parent in storage.parents)


class Storages:
    """Makes the storages of one function, each with a higher serial number than its parents."""

    def __init__(self) -> None:
        self._serials = count()
        self._reshapes: dict[tuple[Storage, Box | None, tuple[int, ...]], Place] = {}

    def new(self, born: int, kind: Kind = Kind.OWNED, parents: Sequence[Place] = ()) -> Place:
        """Fresh memory, or perhaps a part of one of `parents`."""
        aliases = parents[0].aliases if parents else AliasSet()
        for parent in parents:
            aliases.join(parent.aliases)
            born, kind = min(born, parent.storage.born), kind | parent.kind
        return Place(Storage(next(self._serials), born, kind, aliases, parents))

    def either(self, born: int, places: Iterable[Place]) -> Place:
        """One of these places, chosen at run time."""
        places = list(dict.fromkeys(places))
        known = [place for place in places if Kind.PENDING not in place.kind] or places
        if len({(place.storage, place.box, place.axes) for place in known}) == 1:
            return known[0]
        return self.new(born, Kind.OWNED, known)

    def reshape(self, place: Place, result: AnyValue) -> Place:
        """The same elements under the shape of `result`. Equal static shapes share a storage."""
        if place.box is None and place.storage.is_reshape:
            place = place.storage.parents[0]
        type, key = result.type, None
        if isinstance(type, RankedTensorType) and type.is_static:
            key = (*place.elements, type.shape)
        if key and key in self._reshapes:
            return self._reshapes[key]
        made = self.new(place.storage.born, Kind.OWNED, [place])
        made.storage.is_reshape = True
        return self._reshapes.setdefault(key, made) if key else made


def overlap(one: Place, other: Place, holes: Sequence[Box] = ()) -> bool:
    """Whether `one` may meet `other` outside `holes`, which are boxes of the latter's storage."""
    if one.aliases is not other.aliases:
        return False
    pending = [(one, other, holes)]
    for _ in range(_MOST_STEPS):
        if not pending:
            return False
        one, other, holes = pending.pop()
        mine, theirs = one.storage, other.storage
        newer = mine if mine.serial > theirs.serial else theirs
        if mine is theirs:
            if _boxes_meet(one, other, holes):
                return True
        elif newer.loop:
            if mine.loop is not theirs.loop or not (mine.exclusive or theirs.exclusive):
                return True
        elif newer is mine:
            pending += ((parent, other, holes) for parent in mine.parents)
        else:
            pending += ((one, parent, ()) for parent in theirs.parents)
    return True


def _boxes_meet(one: Place, other: Place, holes: Sequence[Box]) -> bool:
    if one.box is None:
        return True
    # A cast through an unranked type can change the rank only on a path that never runs.
    rank = len(one.box)
    theirs = () if other.box is None else (other.box, *other.hulls)
    return not any(
        any(len(hole) == rank and contains(hole, mine) for hole in holes)
        or any(len(box) == rank and disjoint(mine, box) for box in theirs)
        for mine in (one.box, *one.hulls)
    )
