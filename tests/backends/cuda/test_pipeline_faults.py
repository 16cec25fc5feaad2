"""Our pipelined matmul is right in the simulator, and each planted fault in it is reported."""

import numpy as np
import pytest
from on_gpu import lowered, spoil_ptx

import terrace
from terrace.dialects import affine
from terrace.ir import Builder
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.pipeline import Observer
from terrace.ir.types import MemRefType
from terrace.target import Tuning

STAGES = 3
MATMUL = """
func.func @main(%a: tensor<64x256xf16>, %b: tensor<256x64xf16>) -> tensor<64x64xf32> {
  %zero = arith.constant dense<0.0> : tensor<64x64xf32>
  %c = linalg.matmul ins(%a, %b : tensor<64x256xf16>, tensor<256x64xf16>)
                     outs(%zero : tensor<64x64xf32>) -> tensor<64x64xf32>
  return %c : tensor<64x64xf32>
}"""
RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(-4, 5, shape).astype(np.float16) for shape in [(64, 256), (256, 64)])


def compiled(*observers):
    return lowered(MATMUL, Tuning((64, 64, 32), (2, 2), STAGES), observers).link()


@pytest.fixture(scope="module")
def program():
    return compiled()


def test_it_is_right(program):
    assert np.array_equal(program(A, B), A.astype(np.float32) @ B.astype(np.float32))


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        pytest.param(r"cp\.async\.wait_group \d+;", "", "in flight", id="a dropped wait"),
        pytest.param(
            rf"wait_group {STAGES - 2};", f"wait_group {STAGES - 1};", "in flight", id="a lax wait"
        ),
        pytest.param(r"bar\.sync 0;", "", "race", id="a dropped barrier"),
    ],
)
def test_a_planted_fault_is_reported(program, monkeypatch, pattern, replacement, kind):
    spoil_ptx(monkeypatch, pattern, replacement)
    with pytest.raises(terrace.ExecutionError) as caught:
        program(A, B)
    assert caught.value.__cause__.kind == kind
    assert caught.value.location.line == 4


class OneBufferTooFew(Observer):
    """Folds each ring of tiles onto all but one of its buffers."""

    def after(self, step, module, seconds):
        for op in module.walk() if step.name == "pipeline-loops" else ():
            operands = list(op.operands)
            for position, value in enumerate(op.operands):
                if isinstance(value.type, MemRefType) and value.type.shape[:-2] == (STAGES,):
                    b, slot = Builder.before(op), [operands[position + 1]]
                    folded = AffineMap(1, 0, (Dim(0) % (STAGES - 1),))
                    operands[position + 1] = b.add(affine.Apply(folded, slot)).result
                    op.set_operands(operands, op.segments)


def test_one_buffer_too_few_is_reported():
    with pytest.raises(terrace.ExecutionError) as caught:
        compiled(OneBufferTooFew())(A, B)
    assert caught.value.__cause__.kind in ("in flight", "race")
