"""The threads of a launch. They run in turn, each until it has to wait for others."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from terrace.interpreter.coroutine import Coroutine
from terrace.interpreter.machine import Frame
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import Shape, Trap
from terrace.ir import Operation

WARP = 32
Condition = Callable[[], bool]
T = TypeVar("T")


class Meeting:
    """A barrier, which is used again and again."""

    def __init__(self) -> None:
        self._arrived = self._round = 0

    def arrive(self, expected: Callable[[], int]) -> Condition:
        """Gives whether all have come. `expected` may fall, as threads end."""
        mine, self._arrived = self._round, self._arrived + 1

        def is_over() -> bool:
            if self._round == mine and self._arrived >= expected():
                self._round, self._arrived = mine + 1, 0
            return self._round > mine

        is_over()
        return is_over


@dataclass(eq=False)
class Block:
    shared: list[Buffer]
    """Its workgroup buffers, and last its dynamic shared memory."""
    cluster: "Sequence[Block]"
    alive: int
    meetings: dict[Hashable, Meeting] = field(default_factory=lambda: defaultdict(Meeting))
    objects: dict[Operation, Any] = field(default_factory=dict[Operation, Any])
    """What ops have made once for all its threads."""


@dataclass(eq=False)
class Thread:
    """Where in a launch a frame runs. `places` is by the name of the op that asks."""

    places: dict[str, Shape]
    block: Block
    number: int
    warp: "Sequence[Thread]" = ()
    offered: dict[Operation, list[Any]] = field(default_factory=dict[Operation, list[Any]])
    """What it has handed to each shuffle so far."""
    copies: list[list[tuple[Buffer, Any, Any]]] = field(default_factory=lambda: [[]])
    """Its asynchronous copies in flight, by group. The last group is still open."""
    at_end: list[Callable[[], None]] = field(default_factory=list[Callable[[], None]])
    pause: Callable[[], None] = lambda: None
    awaited: Condition = lambda: True
    is_at_barrier: bool = False
    _states: dict[object, Any] = field(default_factory=dict[object, Any])

    def state(self, kind: "Callable[[Thread], T]") -> T:
        """What a family of ops remembers of this thread."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]

    def wait(
        self, condition: Condition = lambda: True, why: Callable[[], str] | None = None
    ) -> None:
        """Let the others run. `why` says what is missing, if that is not threads at a barrier."""
        self.awaited, self.is_at_barrier = condition, why is None
        self.pause()
        if not condition():
            message = why() if why else "other threads wait elsewhere"
            raise Trap(f"waits for ever: {message}", "check the counts and the order of barriers")

    def meet(self, name: Hashable, expected: Callable[[], int]) -> None:
        self.wait(self.block.meetings[name].arrive(expected))


def thread_of(frame: Frame) -> Thread:
    if frame.thread is None:
        raise Trap("runs outside a launch")
    return frame.thread


def in_step(threads: Sequence[Thread], run: Callable[[Thread], None]) -> None:
    """Run threads in turn, until all have finished. In a deadlock, one goes on to report it."""
    alive: dict[Thread, Coroutine] = {}
    try:
        for thread in threads:
            alive[thread] = Coroutine(lambda thread=thread: run(thread))
            thread.pause = alive[thread].pause
        while alive:
            ready = [thread for thread in alive if thread.awaited()]
            for thread in ready or [min(alive, key=lambda thread: thread.is_at_barrier)]:
                alive[thread].resume()
                if alive[thread].is_done:
                    del alive[thread]
    finally:
        for coroutine in alive.values():
            coroutine.abandon()
