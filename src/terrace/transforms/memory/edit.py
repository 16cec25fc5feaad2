"""Small changes to the values that ops pass on, and to the blocks that they branch to."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager

from terrace.dialects import cf, func
from terrace.ir import AnyValue, Block, Builder, Operation, Region, Value
from terrace.ir.attributes import DictionaryAttr
from terrace.ir.types import FunctionType, Type


def append_operands(op: Operation, values: Sequence[AnyValue]) -> None:
    """Lengthen the op's last list of operands."""
    if values:
        segments = [*op.segments[:-1], op.segments[-1] + len(values)]
        op.set_operands([*op.operands, *values], segments)


def append_result(op: Operation, type: Type) -> AnyValue:
    op.values = (*op.values, Value(type, op, len(op.values)))
    return op.values[-1]


def append_result_type(function: func.FunctionLike, type: Type) -> None:
    old = function.function_type
    function.function_type = FunctionType(old.inputs, (*old.results, type))
    if function.res_attrs:
        function.res_attrs = (*function.res_attrs, DictionaryAttr())


@contextmanager
def edges_split(regions: Sequence[Region]) -> Generator[None]:
    """Meanwhile a block with several predecessors is entered only by `cf.br`, so that each edge
    has a place for code of its own. Afterwards the added blocks that got none go again.
    """
    added: list[tuple[Operation, int, Block]] = []
    for region in regions:
        entries = dict.fromkeys(region.blocks, 0)
        for block in region.blocks:
            for successor in block.terminator.successors:
                entries[successor] += 1
        for op in [block.terminator for block in region.blocks]:
            for index, successor in enumerate(() if isinstance(op, cf.Branch) else op.successors):
                if entries[successor] > 1:
                    block = region.append(Block(value.type for value in successor.arguments))
                    Builder(block, None, op.location).add(cf.Branch(successor, block.arguments))
                    op.successors[index] = block
                    added.append((op, index, block))
    yield
    for op, index, block in added:
        branch = block.terminator
        if block.first is branch and branch.operands == block.arguments:
            op.successors[index] = branch.successors[0]
            branch.erase()
    for region in regions:
        region.blocks = [block for block in region.blocks if block.first]
