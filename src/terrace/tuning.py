"""Tuning on request: time a program on this machine's GPU with each legal tile and stage count.

One choice serves all of a program's contractions. Only kernels are timed, by the GPU's own clock.
"""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from terrace import api
from terrace.backends.cuda import records
from terrace.backends.cuda.binary import kernels_of
from terrace.backends.cuda.runtime.driver import Gpu
from terrace.backends.cuda.runtime.program import CudaProgram
from terrace.comparison import difference
from terrace.errors import InputError
from terrace.externals import Externals
from terrace.parameter import Array
from terrace.program import Program
from terrace.target import Tuning
from terrace.transforms.gpu.choices import tunings

_TIMED_CALLS = 5
_MARGIN = 0.98
"""A choice replaces the compiler's own only if it is faster by more than noise."""


class Trial(NamedTuple):
    tuning: Tuning
    milliseconds: float
    fault: str | None
    """How its results differ from those of the compiler's own choice. Then it cannot win."""


def tune(
    source: api.Source,
    *arguments: Any,
    seconds: float | None = None,
    entry: str | None = None,
    donate: Iterable[int] = (),
    arch: str | None = None,
    strict: bool = False,
    tf32: bool = False,
    externals: Externals | None = None,
) -> Program:
    """Find the fastest tiles and stages for calls with `arguments`, and compile for `cuda`.

    The winner is kept in the cache, so `compile` with the same keywords then uses it too. No
    trial starts after `seconds`. The arguments are left as they are.
    """
    keywords: dict[str, Any] = {"target": "cuda", "entry": entry, "donate": tuple(donate)}
    keywords |= {"arch": arch, "strict": strict, "tf32": tf32, "externals": externals or {}}
    tuner = Tuner(source, api.Options(**keywords))
    tuner.keep(list(tuner.trials(arguments, seconds)))
    return api.compile(source, **keywords)


class Tuner:
    def __init__(self, source: api.Source, options: api.Options) -> None:
        if options.target != "cuda":
            message = f"the target {options.target} has nothing to tune"
            raise InputError(message, fix="choose the target cuda")
        if options.kernel:
            raise InputError("tuning chooses the kind of kernel itself", fix="leave out the kernel")
        self._first, self._options = api.prepare(source, options), options
        self.signature = self._first.signature
        self._key = records.key_of(self._first.module, self._first.context)

    def trials(self, arguments: Sequence[Any], seconds: float | None) -> Iterator[Trial]:
        """The compiler's own choice, and then each other one that gives other kernels."""
        start, seen, wanted = time.monotonic(), set[tuple[str, ...]](), list[Array]()
        assert self._first.context.gpu
        for tuning in Tuning(), *tunings(self._first.context.gpu):
            if seen and seconds is not None and time.monotonic() - start > seconds:
                return
            compilation = api.prepare(self._first.module, self._options)
            compilation.context.tuning = tuning
            try:
                compilation.lower()
            except InputError:
                if not seen:
                    raise
                continue  # One of the contractions cannot be tiled so.
            code = tuple(kernel.ptx for kernel in kernels_of(compilation.module).values())
            if code in seen:
                continue
            results, milliseconds = self._measured(compilation.link(), arguments)
            wanted = wanted if seen else results
            seen.add(code)
            faults = (difference(got, want) for got, want in zip(results, wanted, strict=True))
            yield Trial(tuning, milliseconds, next(filter(None, faults), None))

    def _measured(self, program: Program, arguments: Sequence[Any]) -> tuple[list[Array], float]:
        """What a call leaves, and its time. The first two calls upload weights and make a graph."""
        assert isinstance(program, CudaProgram) and isinstance(program.device, Gpu)
        written = [p.index for p in self.signature.parameters if p.is_donated or p.is_buffer]
        times, left = list[float](), list[Array]()
        for _ in range(2 + _TIMED_CALLS):
            given = [self._copy(n, x) if n in written else x for n, x in enumerate(arguments)]
            with program.device.stopwatch() as laps:
                results: Any = program(*given)
            if not times:
                results = [results] if len(self.signature.results) == 1 else results
                buffers = [given[p.index] for p in self.signature.parameters if p.is_buffer]
                left = [np.asarray(each) for each in (*results, *buffers)]
            times.append(sum(laps))
        return left, statistics.median(times[2:])

    def _copy(self, position: int, argument: Any) -> Array:
        return self.signature.parameters[position].view(argument).copy(order="K")

    def keep(self, trials: Sequence[Trial]) -> Trial:
        """Put the winner in the cache."""
        own, right = trials[0], [trial for trial in trials if not trial.fault]
        best = min(right, key=lambda trial: trial.milliseconds, default=own)
        best = best if best.milliseconds < _MARGIN * own.milliseconds else own
        records.keep(self._key, best.tuning, best.milliseconds)
        return best
