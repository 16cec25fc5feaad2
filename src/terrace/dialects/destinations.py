"""Ops that are given their outputs, as those of linalg and tm_tensor are."""

from collections.abc import Iterable

from terrace.ir import AnyValue, Effects, Op
from terrace.ir.types import MemRefType, RankedTensorType, Type


def tensor_types(outputs: Iterable[AnyValue]) -> list[Type]:
    """The types of the results of an op with these outputs."""
    return [value.type for value in outputs if isinstance(value.type, RankedTensorType)]


class WithDestinations(Op):
    """Writes each output that is a memref, and gives a result for each that is a tensor."""

    effects = Effects.PURE

    def own_effects(self) -> Effects:
        for use in self.slots:
            if isinstance(use.value.type, MemRefType):
                return Effects.READ | Effects.WRITE
        return self.effects
