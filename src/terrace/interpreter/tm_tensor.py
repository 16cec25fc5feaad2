"""Rules for torch-mlir's own ops."""

from typing import Any

import numpy as np

from terrace.dialects import tm_tensor
from terrace.interpreter.lanes import runs_on_lanes
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.values import Grid, require_equal, take


def _writable(output: Any) -> Buffer | Grid:
    return output if isinstance(output, Buffer) else Grid(output)


def _results(*outputs: Buffer | Grid) -> list[Any]:
    return [output.value() for output in outputs if isinstance(output, Grid)]


@rule(tm_tensor.Scan)
def scan(op: tm_tensor.Scan) -> Run:
    """As torch-mlir lowers it: the accumulator is written from the second element on."""
    dim = op.dimension

    def run(frame: Frame, source: Any, output: Any, initial: Any) -> list[Any]:
        shape = source.shape
        require_equal("its input and its output", shape, output.shape)
        others = shape[:dim] + shape[dim + 1 :]
        require_equal("the other dimensions and the accumulator", others, initial.shape)
        result, accumulator = _writable(output), _writable(initial)
        all_rows = [(slice(None),) * len(others)]
        for row in all_rows if runs_on_lanes(op.region) else np.ndindex(*others):
            keys = [(*row[:dim], index, *row[dim:]) for index in range(shape[dim])]
            for index, key in enumerate(keys):
                if index == 0:
                    result[key] = take(source, key) if op.inclusive else accumulator[row]
                else:
                    next_in = take(source, key if op.inclusive else keys[index - 1])
                    total = frame.run(op.region, (result[keys[index - 1]], next_in))[0]
                    result[key] = accumulator[row] = total
        return _results(result, accumulator)

    return run
