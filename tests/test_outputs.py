"""`out=`, and the memory of results."""

import functools
import resource

import ml_dtypes
import numpy as np
import pytest

import terrace

SQUARES = """func.func @main(%x: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?xf32>, index) {
  %y = arith.mulf %x, %x : tensor<?x?xf32>
  %z = arith.addf %x, %x : tensor<?x?xf32>
  %flat = tensor.collapse_shape %z [[0, 1]] : tensor<?x?xf32> into tensor<?xf32>
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x?xf32>
  return %y, %flat, %n : tensor<?x?xf32>, tensor<?xf32>, index
}"""
PRODUCT = """func.func @main(%a: tensor<3x3xf32>) -> tensor<3x3xf32> {
  %zero = arith.constant dense<0.0> : tensor<3x3xf32>
  %y = linalg.matmul ins(%a, %a : tensor<3x3xf32>, tensor<3x3xf32>)
    outs(%zero : tensor<3x3xf32>) -> tensor<3x3xf32>
  return %y : tensor<3x3xf32>
}"""
SWAP = """func.func @main(%a: tensor<2xbf16>, %b: tensor<2xbf16>)
    -> (tensor<2xbf16>, tensor<2xbf16>) {
  return %b, %a : tensor<2xbf16>, tensor<2xbf16>
}"""
TWICE = """func.func @main(%x: f32) -> (memref<2xf32>, memref<2xf32>) {
  %m = memref.alloc() : memref<2xf32>
  linalg.fill ins(%x : f32) outs(%m : memref<2xf32>)
  return %m, %m : memref<2xf32>, memref<2xf32>
}"""
A = np.arange(9, dtype=np.float32).reshape(3, 3)
targets = pytest.mark.parametrize("target", ["cpu", "reference"])


@functools.cache
def compiled(text, target="cpu", donate=()):
    return terrace.compile(terrace.parse(text), target=target, donate=donate, threads=1)


def layouts():
    yield np.empty((3, 3), np.float32)
    yield np.empty((3, 3), np.float32, order="F")
    yield np.empty((6, 3), np.float32)[::-2]
    yield np.empty((3, 3), ">f4")
    yield np.empty(37, np.uint8)[1:].view(np.float32).reshape(3, 3)


@targets
def test_any_layout_is_filled_and_returned(target):
    for out in layouts():
        assert compiled(PRODUCT, target)(A, out=out) is out
        assert (out == A @ A).all()


@targets
@pytest.mark.parametrize("rows", [0, 3])
def test_some_of_several_results(target, rows):
    x, y, n = A[:rows], np.empty((rows, 3), np.float32), np.empty((), np.int64)
    first, flat, count = compiled(SQUARES, target)(x, out=(y, None, n))
    assert first is y and count is n
    assert (y == x * x).all() and (flat == 2 * x.ravel()).all() and n == rows


def test_results_are_computed_where_they_belong(monkeypatch):
    program, seen = compiled(SQUARES), []
    fill = terrace.outputs.Outputs.fill
    monkeypatch.setattr(terrace.outputs.Outputs, "fill", lambda *a: seen.extend(a[1]) or fill(*a))
    memory = np.full(20, -1, np.float32)
    out = memory[1:10].reshape(3, 3), memory[10:19], np.empty((), np.int64)
    program(A, out=out)
    assert [a is b for a, b in zip(seen, out, strict=True)] == [True] * 3
    assert memory.tolist() == [-1, *(A * A).flat, *(2 * A).flat, -1]


@targets
@pytest.mark.parametrize("donate", [(), (0,)])
def test_an_array_may_be_an_argument_too(target, donate):
    program = compiled(PRODUCT, target, donate)
    assert (program(a := A.copy(), out=a) == A @ A).all()
    memory = np.arange(12, dtype=np.float32)
    assert (program(memory[:9].reshape(3, 3), out=memory[3:].reshape(3, 3)) == A @ A).all()


@targets
def test_results_that_are_arguments_can_change_places(target):
    a, b = np.array([[1, 2], [3, 4]], ml_dtypes.bfloat16)
    compiled(SWAP, target, (0, 1))(a, b, out=(a, b.view(np.uint16)))
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_results_share_memory_with_each_other_but_not_with_a_reused_array():
    assert np.shares_memory(*compiled(TWICE)(1.0))
    _, kept = compiled(TWICE)(1.0, out=(out := np.empty(2, np.float32), None))
    compiled(TWICE)(2.0, out=(out, None))
    assert (kept.tolist(), out.tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize(
    ("out", "reason"),
    [
        (np.empty((3, 4), np.float32), r"result 0 of @main .* shape \(3, 4\)"),
        (np.empty((3, 3)), "float64"),
        (np.broadcast_to(A, (3, 3)), "read-only"),
        (np.lib.stride_tricks.as_strided(A.copy(), strides=(4, 4)), "share memory"),
        (np.float32(1), "a number"),
        ("x", "a Python str"),
        ((A.copy(), A.copy()), "1 result, but out= names 2"),
    ],
)
def test_a_wrong_array_is_refused(out, reason):
    with pytest.raises(terrace.InputError, match=reason):
        compiled(PRODUCT)(A, out=out)


def test_overlapping_arrays_are_refused():
    with pytest.raises(terrace.InputError, match="overlaps that of result 0"):
        compiled(SQUARES)(A, out=(y := A.copy(), y.ravel(), None))


@targets
@pytest.mark.parametrize("shape", [(1, 9), (2, 3), (4, 3)])
def test_a_wrong_dynamic_size_is_refused_and_nothing_beside_it_is_written(target, shape):
    memory = np.zeros(20, np.float32)
    out = memory[: np.prod(shape)].reshape(shape)
    with pytest.raises(terrace.InputError, match=r"result has shape \(3, 3\)"):
        compiled(SQUARES, target)(A, out=(out, None, None))
    assert not memory[out.size :].any()


def test_a_large_result_needs_no_alignment():
    """Stores that pass the caches by are for aligned addresses only."""
    type = "tensor<2048x3072xf32>"
    body = f"%y = arith.negf %x : {type}\n return %y : {type}"
    program = compiled(f"func.func @main(%x: {type}) -> {type} {{ {body} }}")
    x = np.ones((2048, 3072), np.float32)
    out = np.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
    assert (program(x, out=out) == -1).all()


def test_a_repeated_call_takes_no_page_faults_for_its_results():
    program, x = compiled(SQUARES), np.ones((3000, 3000), np.float32)
    assert program(x)[2] == 3000
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(5):
        program(x)
    # Even on huge pages, fresh results would take 35 a call.
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 30
