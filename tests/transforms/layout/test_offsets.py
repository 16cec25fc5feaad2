"""`--lay-out` makes one function of groups that differ only in where their slices start."""

import numpy as np
import pytest
from filechecked import same_results, transformed

import terrace
from terrace.dialects import func

WHOLE, ROW = "tensor<6x40xf32>", "tensor<16xf32>"
DATA = np.arange(240, dtype=np.float32).reshape(6, 40)


def steps(starts, *, written=False):
    """Each step doubles 16 numbers of one row, into a new tensor or where they lie."""
    lines, whole = [], "%x"
    for n, (row, column, stride) in enumerate(starts):
        box = f"[{row}, {column}] [1, 16] [1, {stride}]"
        lines.append(f"""%s{n} = tensor.extract_slice {whole}{box} : {WHOLE} to {ROW}
          %r{n} = linalg.add ins(%s{n}, %s{n} : {ROW}, {ROW})
              outs({f"%s{n}" if written else "%e"} : {ROW}) -> {ROW}""")
        if written:
            lines.append(
                f"%w{n} = tensor.insert_slice %r{n} into {whole}{box} : {ROW} into {WHOLE}"
            )
            whole = f"%w{n}"
    results = [whole] if written else [f"%r{n}" for n in range(len(starts))]
    types = ", ".join([WHOLE if written else ROW] * len(results))
    return f"""func.func @main(%x: {WHOLE}) -> ({types}) {{
      %e = tensor.empty() : {ROW}
      {" ".join(lines)}
      return {", ".join(results)} : {types}
    }}"""


@pytest.mark.parametrize(
    ("starts", "written", "added"),
    [
        ([(0, 3, 1), (5, 3, 1), (2, 3, 1)], False, [1]),
        ([(0, 7, 1), (5, 3, 1), (5, 24, 1)], False, [2]),
        ([(1, 1, 1), (2, 2, 1), (4, 4, 1)], False, [1]),
        ([(0, 3, 1), (5, 3, 1), (2, 3, 2)], False, [0, 0, 0]),
        ([(0, 3, 1), (5, 3, 1), (2, 3, 1)], True, [0, 0, 0]),
    ],
)
def test_only_the_offsets_that_differ_become_arguments(starts, written, added):
    text = steps(starts, written=written)
    module = transformed(text, "simplify", "fuse", "lay-out")
    signatures = [f.function_type.inputs for f in module.find(func.Func)[1:]]
    assert [sum(str(type) == "index" for type in each) for each in signatures] == added
    same_results(text, module, DATA)


def test_each_call_reads_its_own_slice_in_native_code():
    starts = [(0, 7, 1), (5, 3, 1), (5, 24, 1)]
    results = terrace.compile(terrace.parse(steps(starts)))(DATA)
    for (row, column, _), result in zip(starts, results, strict=True):
        np.testing.assert_array_equal(result, 2 * DATA[row, column : column + 16])
