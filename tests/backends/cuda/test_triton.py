"""The simulator on PTX that somebody else's compiler wrote, so that no misreading is shared."""

import importlib.util
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from terrace.backends.cuda.simulator import Function, Memory

pytest.importorskip("triton", reason="Triton is not installed")


@pytest.fixture
def triton_matmul(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    path = Path(__file__).parents[3] / "benchmarks" / "triton_matmul.py"
    spec = importlib.util.spec_from_file_location("triton_matmul", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("element", "dtype", "tile", "warps", "stages", "instruction"),
    [
        ("fp16", np.float16, (64, 64, 32), 4, 3, "m16n8k16.row.col.f32.f16"),
        ("bf16", ml_dtypes.bfloat16, (128, 64, 64), 8, 4, "m16n8k16.row.col.f32.bf16"),
        ("fp32", np.float32, (32, 32, 16), 2, 2, "m16n8k8.row.col.f32.tf32"),
    ],
)
def test_products_are_right(triton_matmul, element, dtype, tile, warps, stages, instruction):
    kernel = triton_matmul.ahead_of_time(element, tile, warps, stages)
    ptx, (m, n, k) = kernel.asm["ptx"], (150, 80, 336)
    assert instruction in ptx and "cp.async" in ptx
    random, memory = np.random.default_rng(0), Memory()
    # Small whole numbers, so that every type gives the exact product, rounded once.
    a, b = (random.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), (k, n)])
    want = (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)
    addresses = [memory.allocate(array.nbytes) for array in (a, b, want)]
    for address, array in zip(addresses, (a, b), strict=False):
        memory.view(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
    function = Function(ptx, "matmul", memory)
    values = [*addresses, m, n, k, 0, 0]  # The last ones point at scratch that it does not use.
    pairs = zip(values, function.entry.parameters, strict=False)
    parameters = [value.to_bytes(parameter.size, "little") for value, parameter in pairs]
    grid = -(-m // tile[0]), -(-n // tile[1]), 1
    counts = function.launch(
        grid, (32 * warps, 1, 1), parameters, kernel.metadata.shared, count_conflicts=True
    )
    got = memory.view(addresses[2], want.nbytes).view(dtype).reshape(m, n)
    assert np.array_equal(got, want)
    # Triton's swizzles are made to spare `ldmatrix` all conflicts.
    assert {c.conflicts for c in counts if c.instruction.opcode.startswith("ldmatrix")} == {0}
