"""Random schedules that keep a loop's meaning, found without the code that checks them."""

import itertools

from terrace.dialects import gpu
from terrace.ir.attributes import IntegerAttr, UnitAttr

_LAST_STAGE = 4


def ask(loop, stages):
    loop.attributes["terrace.num_stages"] = IntegerAttr(stages)


def give(loop, rng):
    """Start from the loop as it is, and make each random move that breaks no dependence."""
    ops = list(loop.body.entry)[:-1]
    edges = {op: [] for op in ops}
    for edge in itertools.chain(_through_values(loop, ops), _through_memory(ops)):
        edges[edge[0]].append(edge)
        edges[edge[1]].append(edge)
    places, last = {op: (0, float(n)) for n, op in enumerate(ops)}, rng.randint(1, _LAST_STAGE)
    for op in ops[::-1] * 4:
        old = places[op]
        stage = min(max(old[0] + rng.choice([-1, 0, 1, 1, 2]), 0), last)
        places[op] = stage, rng.choice([old[1], rng.uniform(-1, len(ops))])
        if any((places[a][0] - trips, places[a][1]) > places[b] for a, b, trips in edges[op]):
            places[op] = old
    loop.attributes["__test_pipelining_loop__"] = UnitAttr()
    for order, op in enumerate(sorted(ops, key=lambda op: places[op][1])):
        op.attributes["__test_pipelining_stage__"] = IntegerAttr(places[op][0])
        op.attributes["__test_pipelining_op_order__"] = IntegerAttr(order)


def _operands(op):
    return [value for inner in op.walk() for value in inner.operands]


def _through_values(loop, ops):
    body = loop.body.entry
    handed_on = dict(zip(body.arguments[1:], body.terminator.operands, strict=True))
    for op in ops:
        for value in _operands(op):
            trips = 0
            while value in handed_on and trips <= len(handed_on):
                value, trips = handed_on[value], trips + 1
            if value.producer and value.block is body:
                yield value.producer, op, trips


def _through_memory(ops):
    """All that touches a thread's own buffers stays in order, as does all that touches boards."""
    for kind in "own", "board":
        touching = [
            op
            for op in ops
            if any((value.name or "").startswith(kind) for value in _operands(op))
            or (kind == "board" and op.find(gpu.Barrier))
        ]
        yield from ((a, b, 0) for a, b in itertools.pairwise(touching))
        if touching:
            yield touching[-1], touching[0], 1
