"""What was decided for one loop, and the remark that says so."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from terrace.dialects import gpu, scf
from terrace.errors import Note, Remark
from terrace.ir import AnyValue, Operation
from terrace.transforms.gpu import build
from terrace.transforms.pipelining.loads import Obstacle
from terrace.transforms.pipelining.schedule import Schedule, describe

KIND = "pipelining"
USUAL_STAGES = 4


@dataclass
class Plan:
    loop: scf.For
    stages: int
    ahead: dict[Operation, int] = field(default_factory=dict[Operation, int])
    """The ops that run early, and by how many trips."""
    loads: dict[Operation, str] = field(default_factory=dict[Operation, str])
    """Those of them for whose sake it is done, and where their data waits."""
    stopped: dict[Operation, Obstacle] = field(default_factory=dict[Operation, Obstacle])
    """The loads that stay."""
    limits: list[Note] = field(default_factory=list[Note])
    """Why there are fewer stages than were asked for."""

    def limit(self, most: int, why: Note, explain: bool) -> None:
        if self.stages > most:
            self.stages = most
            self.limits += [why] if explain or most < 2 else []

    def move(self, load: Operation, needed: Mapping[Operation, None], trips: int, to: str) -> None:
        self.loads[load] = to
        self.ahead.update({op: max(trips, self.ahead.get(op, 0)) for op in needed})

    def remark(self, schedule: Schedule) -> Remark:
        notes = list(self.limits)
        alike = Counter(
            (x.location, describe(x), self.ahead[x], to) for x, to in self.loads.items()
        )
        for (location, name, trips, to), count in alike.items():
            message = f"{name} runs {trips} trip{'s' * (trips > 1)} ahead, into {to}"
            notes.append(Note(location, message + f" ({count} times)" * (count > 1)))
        for load, obstacle in self.stopped.items():
            notes.append(Note(load.location, f"{describe(load)} does not run ahead"))
            notes.append(Note(obstacle.op.location, f"this {obstacle.op.name} {obstacle.reason}"))
        rows = [{"op": describe(op), "stage": stage} for op, stage in schedule.stages.items()]
        message = f"the loop is pipelined in {self.stages} stages"
        data = {"stages": self.stages, "schedule": rows}
        return Remark(KIND, self.loop.location, message, tuple(notes), data=data)


def limit_to_room(
    plan: Plan, launch: gpu.Launch, tiles: Sequence[AnyValue], budget: int, explain: bool
) -> None:
    stage = sum(map(build.bytes_of, tiles))
    rest = build.shared_bytes(launch) - stage
    takers = [
        f"{buffer} takes {build.bytes_of(buffer)} bytes{' a stage' * (buffer in tiles)}"
        for buffer in launch.workgroup_buffers
    ]
    needs = f"{plan.stages} stages need {plan.stages * stage + rest} bytes of shared memory"
    note = Note(launch.location, f"{needs}, and there are {budget}: {', '.join(takers)}")
    plan.limit((budget - rest) // max(stage, 1), note, explain)


def declined(loop: scf.For, obstacle: Obstacle, notes: tuple[Note, ...] = ()) -> Remark:
    op, reason = obstacle
    message = f"the loop is not pipelined: {'it' if op is loop else op.name} {reason}"
    here = () if op is loop else (Note(op.location, f"this is the {op.name}"),)
    return one_stage(loop, message, (*notes, *here))


def one_stage(op: Operation, message: str, notes: tuple[Note, ...] = ()) -> Remark:
    return Remark(KIND, op.location, message, notes, data={"stages": 1, "schedule": []})
