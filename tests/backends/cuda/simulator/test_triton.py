"""The simulator on PTX that somebody else's compiler wrote, so that no misreading is shared."""

import importlib.util
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from terrace.backends.cuda.simulator import Function, Memory
from terrace.backends.cuda.tensor_maps import SWIZZLES, TensorMap

pytest.importorskip("triton", reason="Triton is not installed")
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}


@pytest.fixture
def triton_matmul(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    path = Path(__file__).parents[4] / "benchmarks" / "triton_matmul.py"
    spec = importlib.util.spec_from_file_location("triton_matmul", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Product:
    """Small whole numbers, so that every type gives the exact product, rounded once."""

    def __init__(self, dtype, m, n, k, form="plain"):
        random, self.memory = np.random.default_rng(0), Memory()
        a, b = (random.integers(-4, 5, shape).astype(np.float32) for shape in [(m, k), (k, n)])
        self.want = (a @ b * (1 + (form == "doubled"))).astype(dtype)
        inputs = [(x.T if form == "transposed" else x).astype(dtype, order="C") for x in (a, b)]
        self.arrays = [*inputs, self.want]
        self.addresses = [self.memory.allocate(array.nbytes) for array in self.arrays]
        for address, array in zip(self.addresses, inputs, strict=False):
            self.memory.view(address, array.nbytes)[:] = array.reshape(-1).view(np.uint8)

    def check(self, kernel, values, tile, **options):
        function = Function(kernel.asm["ptx"], kernel.name, self.memory)
        # The last parameters point at scratch that it does not use.
        pairs = zip([*values, 0, 0], function.entry.parameters, strict=False)
        parameters = [v if isinstance(v, bytes) else v.to_bytes(p.size, "little") for v, p in pairs]
        (m, n), threads = self.want.shape, 32 * kernel.metadata.num_warps
        grid = -(-m // tile[0]), -(-n // tile[1]), 1
        counts = function.launch(
            grid, (threads, 1, 1), parameters, kernel.metadata.shared, **options
        )
        got = self.memory.view(self.addresses[2], self.want.nbytes).view(self.want.dtype)
        assert np.array_equal(got.reshape(m, n), self.want)
        return counts


@pytest.mark.parametrize(
    ("arch", "element", "tile", "warps", "stages", "instruction"),
    [
        (80, "fp16", (64, 64, 32), 4, 3, "m16n8k16.row.col.f32.f16"),
        (80, "bf16", (128, 64, 64), 8, 4, "m16n8k16.row.col.f32.bf16"),
        (80, "fp32", (32, 32, 16), 2, 2, "m16n8k8.row.col.f32.tf32"),
        # Threads lay these tiles out, so a wrong swizzle cannot cancel against TMA's.
        (90, "fp16", (64, 128, 32), 4, 3, "m64n128k16.f32.f16"),
        (90, "bf16", (128, 16, 64), 8, 3, "m64n16k16.f32.bf16"),
    ],
)
def test_products_are_right(triton_matmul, arch, element, tile, warps, stages, instruction):
    kernel = triton_matmul.ahead_of_time(element, tile, warps, stages, arch)
    assert instruction in kernel.asm["ptx"] and "cp.async.c" in kernel.asm["ptx"]
    product = Product(DTYPES[element], *(sizes := (150, 80, 336)))
    counts = product.check(kernel, [*product.addresses, *sizes], tile, count_conflicts=True)
    # Triton's swizzles are made to spare `ldmatrix` all conflicts.
    conflicts = {c.conflicts for c in counts if c.instruction.opcode.startswith("ldmatrix")}
    assert arch == 90 or conflicts == {0}


@pytest.mark.parametrize(
    ("element", "tile", "warps", "form", "ending"),
    [
        ("bf16", (128, 128, 64), 8, "plain", r"%rd\d+, %rd\d+, \S+ 1, 1, 0, 1;"),
        ("fp16", (64, 32, 16), 4, "transposed", r"%rd\d+, %rd\d+, \S+ 1, 1, 1, 0;"),
        ("fp16", (64, 32, 32), 4, "doubled", r"\}, \{[^}]*\}, %rd\d+, \S+ 1, 1, 1;"),
    ],
)
def test_products_through_tensor_maps_are_right(triton_matmul, element, tile, warps, form, ending):
    kernel = triton_matmul.ahead_of_time_with_maps(element, tile, warps, 3, form)
    assert re.search(f"wgmma.mma_async.*{ending}", kernel.asm["ptx"])
    product, values = Product(DTYPES[element], 136, 72, k := 328, form), []
    facts = zip(product.addresses, product.arrays, kernel.metadata.tensordesc_meta, strict=True)
    for address, array, meta in facts:
        box, swizzle = tuple(meta["block_size"][::-1]), SWIZZLES[meta["swizzle"]]
        map = TensorMap(address, 2, array.shape[::-1], array.strides[:1], box, swizzle)
        assert map.problem() is None
        values += [map.packed(), *array.shape, array.shape[1], 1]
    product.check(kernel, [*values, k], tile, seed=0 if form == "transposed" else None)
