"""What terrace-opt reports while passes run: the IR between them, and their times."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass

from terrace.ir import Operation
from terrace.ir.pipeline import Observer, Step


@dataclass
class Dumper(Observer):
    pieces: Callable[[Operation], Iterable[str]]
    before_each: bool
    after_each: bool
    only_changes: bool
    _earlier: str = ""

    def before(self, step: Step, module: Operation) -> None:
        if self.before_each or self.only_changes:
            self._earlier = "".join(self.pieces(module))
        if self.before_each:
            _dump("Before", step, self._earlier)

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        if self.after_each:
            text = "".join(self.pieces(module))
            if not self.only_changes or text != self._earlier:
                _dump("After", step, text)


def _dump(when: str, step: Step, text: str) -> None:
    print(f"// -----// IR Dump {when} {step.name} //----- //\n{text}\n", file=sys.stderr)


class Timer(Observer):
    """Adds up wall time by the name of the step."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, name: str) -> Generator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def after(self, step: Step, module: Operation, seconds: float) -> None:
        self.seconds[step.name] += seconds

    def report(self) -> str:
        total = sum(self.seconds.values())
        rows = (
            f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}"
            for name, seconds in [*self.seconds.items(), ("Total", total)]
        )
        return "\n".join(
            ["... Execution time report ...", "  ----Wall Time----  ----Name----", *rows]
        )
