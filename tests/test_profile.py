from types import SimpleNamespace

import numpy as np

import terrace
from terrace import api, target
from terrace.cli.main import main
from terrace.errors import Location, Source
from terrace.profile.kernels import Profiler, Row, table
from terrace.profile.peaks import Peaks
from terrace.profile.work import WorkCounter

REPEATED_PRODUCT = """func.func @main(%x: tensor<ROWSx32xf32>, %w: tensor<32x32xf32>,
    %c: tensor<ROWSx32xf32>) -> tensor<ROWSx32xf32> {
  %n = arith.constant 3 : index
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %r = scf.for %i = %0 to %n step %1 iter_args(%y = %c) -> tensor<ROWSx32xf32> {
    %z = linalg.matmul ins(%x, %w : tensor<ROWSx32xf32>, tensor<32x32xf32>)
      outs(%y : tensor<ROWSx32xf32>) -> tensor<ROWSx32xf32>
    scf.yield %z : tensor<ROWSx32xf32>
  }
  return %r : tensor<ROWSx32xf32>
}"""
GATHER = """func.func @main(%table: tensor<1000x8xf32>, %ids: tensor<4xindex>) -> tensor<4x8xf32> {
  %e = tensor.empty() : tensor<4x8xf32>
  %r = linalg.generic {iterator_types = ["parallel", "parallel"],
    indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>]}
    ins(%ids : tensor<4xindex>) outs(%e : tensor<4x8xf32>) {
  ^bb0(%id: index, %o: f32):
    %j = linalg.index 1 : index
    %v = tensor.extract %table[%id, %j] : tensor<1000x8xf32>
    linalg.yield %v : f32
  } -> tensor<4x8xf32>
  return %r : tensor<4x8xf32>
}"""


def lowered(text):
    compilation = api.prepare(terrace.parse(text), api.Options())
    compilation.lower([counter := WorkCounter()])
    return compilation, counter.work


def product_row(rows):
    profiler = Profiler(*lowered(REPEATED_PRODUCT.replace("ROWS", rows)))
    x, w = np.ones((16, 32), np.float32), np.ones((32, 32), np.float32)
    for _ in range(2):
        assert (profiler.program(x, w, x) == 1 + 3 * 32).all()
        profiler.record()
    return next(row for row in profiler.rows() if row.work)


def test_a_kernel_in_a_loop_is_counted_for_each_launch():
    row = product_row("16")
    assert (row.calls, row.seconds > 0) == (3, True)
    assert row.work.operations == 2 * 16 * 32 * 32
    assert row.work.bytes == 4 * (32 * 32 + 3 * 16 * 32)

    def shown(operations, bandwidth):
        peaks = SimpleNamespace(operations=operations, bandwidth=lambda footprint: bandwidth)
        return " ".join(table([row._replace(seconds=3e-6)], peaks)[1].split()[1:])

    assert shown(64e9, 100e9) == "0.003 100.0% 3 32.8 10.2 51% FMA 16x32x32 matmul:7"
    assert "64% mem" in shown(64e9, 16e9)


def test_a_line_of_python_is_named_by_its_file():
    line = Location(Source("/models/bert.py", "return self.dense(x)", 856))
    assert table([Row("contract", 1.0, 1, None, [line])], None)[1].endswith(" bert.py:856")


def test_dynamic_sizes_are_said_not_guessed():
    assert "dynamic sizes" in table([product_row("?")], None)[1]


def test_a_gather_counts_only_what_it_reads():
    (work,) = lowered(GATHER)[1].values()
    assert (work.operations, work.bytes) == (0, 4 * 8 + 2 * 4 * 8 * 4)


def test_peaks_are_measured_once_for_footprints_that_are_alike():
    peaks = Peaks(target.host(), 2)
    assert peaks.bandwidth(1 << 20) == peaks.bandwidth(3 << 19) != peaks.bandwidth(0)


def test_bench_prints_the_table(tmp_path, capsys):
    (tmp_path / "a.mlir").write_text(GATHER)
    assert main(["bench", str(tmp_path / "a.mlir"), "--seconds", "0"]) == 0
    shown = capsys.readouterr().out
    assert "FMA peak" in shown and "generic:3" in shown
