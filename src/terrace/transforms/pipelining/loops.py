"""Software pipelining: a loop fetches what later trips need while it computes the current one.

It needs no particular form of its input. No load runs for a trip that does not exist, or crosses
a store that may alias it. Each loop that is considered leaves a remark.
"""

from dataclasses import dataclass
from functools import partial

from terrace.analysis.provenance import Provenance
from terrace.dialects import arith, builtin, gpu, scf, vector
from terrace.errors import InputError, Remark
from terrace.ir import Operation
from terrace.ir.attributes import IntegerAttr
from terrace.ir.pipeline import Context, define_pass
from terrace.target import gpu_named
from terrace.transforms.gpu.marks import STAGES, WGMMA
from terrace.transforms.pipelining.copies import pipeline_with_copies
from terrace.transforms.pipelining.loads import Hazards, Obstacle, contraction_loads
from terrace.transforms.pipelining.plan import declined
from terrace.transforms.pipelining.registers import candidates, pipeline_in_registers
from terrace.transforms.pipelining.schedule import MOST_STAGES
from terrace.transforms.pipelining.tiles import recognise, tile_stores
from terrace.transforms.pipelining.tma import pipeline_with_tma
from terrace.transforms.pipelining.trips import counter_width, trip_count


@dataclass(frozen=True)
class Options:
    num_stages: int = 0
    """0 leaves the count to attributes, and without them to the room in shared memory."""


@define_pass("pipeline-loops", Options)
def pipeline_loops(module: Operation, options: Options, context: Context) -> None:
    """Run loads ahead of their uses: into shared memory in rotation, or else into registers."""
    if not 0 <= options.num_stages <= MOST_STAGES:
        fix = f"ask for 1 to {MOST_STAGES}"
        raise InputError(f"a loop cannot have {options.num_stages} stages", fix=fix)
    provenance = Provenance(module, context.entry)
    budget = (context.gpu or gpu_named("sm_80")).shared_bytes
    for launch in filter(_has_groups, module.find(gpu.Launch)):
        room = (context.gpu or gpu_named("sm_90")).shared_bytes
        context.remarks += pipeline_with_tma(launch, partial(_asked, options=options), room)
    for loop, asked in _chosen_loops(module, options):
        # The steady state takes over the loop's attributes, so they outlive the loop.
        attributes = loop.attributes
        remark = _pipeline(loop, asked, budget, Hazards(loop, provenance))
        context.remarks.append(remark)
        attributes[STAGES] = IntegerAttr(remark.data["stages"])


def _chosen_loops(module: Operation, options: Options) -> list[tuple[scf.For, int | None]]:
    """Of a nest, the loop that fills tiles, else the innermost; each with the stages asked for."""
    chosen: dict[scf.For, int | None] = {}
    loops = module.find(scf.For)
    covered = {
        op for launch in module.find(gpu.Launch) if _has_groups(launch) for op in launch.walk()
    }
    for loop in [*filter(tile_stores, reversed(loops)), *reversed(loops)]:
        if loop in covered or any(op in chosen for op in loop.ancestors()):
            continue
        own, asked = options.num_stages or _stated(loop), _asked(loop, options)
        if tile_stores(loop):
            wanted = bool(own or loop.find(vector.Contract))
        else:
            wanted = bool(candidates(loop) if own else asked and contraction_loads(loop))
        if wanted:
            chosen[loop] = asked
            covered.update([loop, *loop.ancestors()])
    return [(loop, chosen[loop]) for loop in loops if loop in chosen]


def _has_groups(launch: gpu.Launch) -> bool:
    """Whether it is a kernel of warp groups, whose tiles only TMA can load early."""
    return any(WGMMA in op.attributes for op in launch.find(vector.Contract))


def _asked(loop: scf.For, options: Options) -> int | None:
    modules = (op for op in loop.ancestors() if isinstance(op, builtin.Module))
    return options.num_stages or next(filter(None, map(_stated, (loop, *modules))), None)


def _stated(op: Operation) -> int | None:
    if (count := op.attributes.get(STAGES)) is None:
        return None
    if not isinstance(count, IntegerAttr) or not 1 <= count.value <= MOST_STAGES:
        raise op.error(f"asks for {count} stages", fix=f"give an integer from 1 to {MOST_STAGES}")
    return count.value


def _pipeline(loop: scf.For, asked: int | None, budget: int, hazards: Hazards) -> Remark:
    step, trips = arith.constant_int(loop.step), trip_count(loop)
    if asked == 1:
        return declined(loop, Obstacle(loop, "is asked to have one stage"))
    if step is not None and step <= 0:
        return declined(loop, Obstacle(loop, f"has the step {step}"))
    if trips is not None and trips < 2:
        return declined(loop, Obstacle(loop, "has fewer than two trips"))
    if counter_width(loop) < 8:
        return declined(loop, Obstacle(loop, f"counts in {loop.lower.type}, which is too narrow"))
    if not tile_stores(loop):
        assert asked
        return pipeline_in_registers(loop, asked, hazards)
    if isinstance(found := recognise(loop), Obstacle):
        return declined(loop, found)
    return pipeline_with_copies(found, asked, budget, hazards)
