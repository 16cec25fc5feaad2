"""Rewrites on tensors that come before the analysis. Each keeps the program's meaning."""

from terrace.dialects import tensor
from terrace.ir import AnyValue, Builder, Operation, Use
from terrace.transforms.bufferize import graphs
from terrace.transforms.bufferize.model import MODELS
from terrace.transforms.bufferize.modules import is_selected, touches_tensors
from terrace.transforms.bufferize.options import Options

_VIEWS = tensor.ExtractSlice, tensor.ExpandShape, tensor.CollapseShape, tensor.Cast
_LONGEST_VIEW = 4


def drop_unreachable_blocks(module: Operation) -> None:
    for region in (r for op in module.walk() for r in op.regions if len(r.blocks) > 1):
        kept = set(graphs.reachable(region))
        for block in (block for block in region.blocks if block not in kept):
            for op in block:
                op.erase()
        region.blocks = [block for block in region.blocks if block in kept]


def decompose(module: Operation, options: Options) -> None:
    """Pads, concatenations and the like become writes to destinations."""
    for op in reversed(module.walk()):  # Bodies first, since they get copied.
        model = MODELS.find(op) if touches_tensors(op) and is_selected(op, options) else None
        if model and (values := model.decompose(op, Builder.before(op))) is not None:
            for old, new in zip(op.values, values, strict=True):
                new.name = old.name
            op.replace(values)


def unshare_empties(module: Operation) -> None:
    """Give each user of a `tensor.empty` its own, just before it.

    It has no elements to share, and a buffer that is born late is alive for less long. Views are
    repeated with it, so that scratch sliced from a static size is still allocated at that size.
    """
    for op in module.find(tensor.Empty):
        pending: list[tuple[AnyValue, list[Operation]]] = [(op.result, [op])]
        for value, chain in pending:
            uses = [use for use in value.uses if not isinstance(use.op, tensor.Dim)]
            paired = _paired(uses)
            for use in (use for use in uses if use not in paired):
                if isinstance(use.op, _VIEWS) and use.index == 0 and len(chain) < _LONGEST_VIEW:
                    pending.append((use.op.values[0], [*chain, use.op]))
                elif not isinstance(use.op, tensor.ParallelInsertSlice):
                    _repeat(chain, use)
        for _, chain in reversed(pending):
            if not chain[-1].values[0].uses:
                chain[-1].erase()


def _paired(uses: list[Use]) -> set[Use]:
    """Slices that are taken out to be put back must stay in one buffer."""
    inserts = {use for use in uses if isinstance(use.op, tensor.InsertSlice) and use.index == 1}
    extracts = {use for use in uses if isinstance(use.op, tensor.ExtractSlice)}
    return inserts | extracts if inserts and extracts else set()


def _repeat(chain: list[Operation], use: Use) -> None:
    user = use.op
    while user.parent and (model := MODELS.find(user.parent)) and model.sealed:
        user = user.parent
    mapping: dict[AnyValue, AnyValue] = {}
    Builder.before(user).copy(chain, mapping)
    use.set(mapping[use.value])
