"""Chooses which lanes run next.

Lanes that are at the same instruction run it together, and the earliest instruction goes first, so
lanes that a branch parted meet again. Lanes that wait for others step aside. If all of them wait,
that is a deadlock.
"""

import random
from collections.abc import Sequence

import numpy as np

from terrace.backends.cuda.simulator.decoding import Action, Jump, Meeting, Read, Wait
from terrace.backends.cuda.simulator.faults import Fault
from terrace.backends.cuda.simulator.hazards import WARP, Array
from terrace.backends.cuda.simulator.lanes import Lanes

Code = Sequence[tuple[Read | None, Action]]
"""Each instruction's guard, and what it does."""
_PATIENCE = 1 << 10
"""How many trips a loop takes before other lanes get a turn, in case it is waiting for them."""
_MOST_TRIES = 8
"""How often in a row all waits may give up, before that counts as a deadlock."""


def _join(groups: dict[int, Array], position: int, mask: Array) -> None:
    if mask.any():
        groups[position] = groups[position] | mask if position in groups else mask


class Schedule:
    """Which lanes are at which instruction. Each lane that is alive is in exactly one group."""

    def __init__(self, code: Code, lanes: Lanes, chance: random.Random | None) -> None:
        self.code, self.lanes, self.chance = code, lanes, chance
        self.trips = self.tries = 0
        self.ready: dict[int, Array] = {0: lanes.alive}
        self.waiting: dict[int, Array] = {}
        """At a `Meeting`."""
        self.blocked: dict[int, Array] = {}
        """At a `Wait`."""
        self.resting: dict[int, Array] = {}

    def run(self) -> None:
        while self.ready or self.waiting or self.resting or self.blocked:
            if self.ready:
                self._advance(*self._next())
                continue
            for position in sorted(self.waiting):  # Those that they wait for may have ended.
                self._meet(position)
            for position in sorted(self.blocked):
                self._try(position, self.blocked.pop(position))
            for position, mask in self.resting.items():
                _join(self.ready, position, mask)
            self.resting.clear()
            if not self.ready:
                self._give_up()

    def _next(self) -> tuple[int, Array]:
        if self.chance is None:
            return (position := min(self.ready)), self.ready.pop(position)
        position = self.chance.choice(sorted(self.ready))
        group, warps = self.ready.pop(position), self.lanes.all // WARP
        present: list[int] = np.unique(warps[group]).tolist()
        going = np.isin(warps, self.chance.sample(present, self.chance.randint(1, len(present))))
        _join(self.resting, position, group & ~going)
        return position, group & going

    def _advance(self, position: int, group: Array) -> None:
        """Run a group until it parts, ends, has to wait, or reaches another group."""
        lanes, code, ready = self.lanes, self.code, self.ready
        whole = None if not (ready or self.waiting or self.resting or self.blocked) else group
        while position not in ready:
            guard, action = code[position]
            mask = whole
            if guard is not None:
                holds = guard(lanes)
                if not holds.all():
                    mask = group & holds
                    if not (count := np.count_nonzero(mask)):
                        position += 1
                        continue
                    if count == np.count_nonzero(group):
                        mask = whole
            lanes.position, lanes.mask = position, mask
            if callable(action):
                action(lanes)
                position += 1
                continue
            if whole is None and mask is None:  # Nobody is anywhere else.
                if isinstance(action, Meeting) and action.then is None:
                    action.run(lanes)
                    position += 1
                    continue
                if isinstance(action, Jump) and action.target is not None:
                    position = action.target
                    continue
            taking = group if mask is None else mask
            _join(ready, position + 1, group & ~taking)
            if isinstance(action, Meeting):
                _join(self.waiting, position, taking)
                self._meet(position)
            elif isinstance(action, Wait):
                self._try(position, taking)
            elif action.target is None:
                lanes.alive = lanes.alive & ~taking
            else:
                self.trips += action.target <= position
                tired = action.target <= position and self.trips % _PATIENCE == 0
                _join(self.resting if tired else ready, action.target, taking)
            return
        _join(ready, position, group)

    def _meet(self, position: int) -> None:
        """Let go those at an instruction for whom nobody is missing."""
        lanes, meeting = self.lanes, self.code[position][1]
        if (here := self.waiting.get(position)) is None:
            return
        assert isinstance(meeting, Meeting)
        places = [position]
        if meeting.members:
            missing = np.packbits(lanes.alive & ~here, bitorder="little").view("<u4").repeat(WARP)
            going = missing & meeting.members(lanes) == 0
        elif meeting.barrier is None:
            going = ~(lanes.alive & ~here).reshape(-1, meeting.width).any(1).repeat(meeting.width)
        else:
            # Warps may reach one barrier by different instructions, but the threads of one may not.
            places = [at for at in self.waiting if self._barrier(at) == meeting.barrier]
            alive = lanes.alive.reshape(-1, WARP)
            whole = [(self.waiting[at].reshape(-1, WARP) == alive).all(1) for at in places]
            arrived = np.any(whole, 0).reshape(len(lanes.blocks), -1).all(1)
            going = arrived.repeat(lanes.per_block)
        for at in places:
            mask = self.waiting.pop(at)
            _join(self.waiting, at, mask & ~going)
            if (mask := mask & going).any():
                lanes.position, lanes.mask = at, mask
                meeting.run(lanes)
                if meeting.then:
                    self._try(at, mask)
                else:
                    _join(self.ready, at + 1, mask)

    def _barrier(self, position: int) -> int | None:
        action = self.code[position][1]
        return action.barrier if isinstance(action, Meeting) else None

    def _wait(self, position: int, mask: Array) -> Wait:
        action = self.code[position][1]
        wait = action.then if isinstance(action, Meeting) else action
        assert isinstance(wait, Wait)
        self.lanes.position, self.lanes.mask = position, mask
        return wait

    def _try(self, position: int, mask: Array) -> None:
        passes = self._wait(position, mask).passing(self.lanes)
        if passes.any():
            self.tries = 0
        _join(self.ready, position + 1, mask & passes)
        _join(self.blocked, position, mask & ~passes)

    def _give_up(self) -> None:
        """Nobody can go on. A wait that may fail does so, in case its thread has other work."""
        self.tries += 1
        failing = [at for at, mask in self.blocked.items() if self._wait(at, mask).may_give_up]
        if failing and self.tries <= _MOST_TRIES:
            for position in failing:
                _join(self.ready, position + 1, self.blocked.pop(position))
            return
        reasons = [self._wait(at, self.blocked[at]).why(self.lanes) for at in sorted(self.blocked)]
        reasons += ["threads that wait elsewhere"] * bool(self.waiting)
        stuck = self.blocked or self.waiting
        self.lanes.position = position = min(stuck)
        listed = "; others wait for ".join(dict.fromkeys(reasons))
        raise Fault(
            "deadlock", f"is in a deadlock: it waits for {listed}", int(stuck[position].argmax())
        )
