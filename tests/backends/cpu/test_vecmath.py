import ctypes
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from terrace import target
from terrace.backends.cpu import jit, runtime, vecmath

ROOT = Path(__file__).parents[3]
TOOL = runpy.run_path(str(ROOT / "tools" / "measure_math.py"))
ulps = TOOL["ulps"]
HOST = target.host()
OLDEST = next(preset for preset in target.PRESETS.values() if preset.runs_on(HOST))

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def mapper(name, element, lanes, machine):
    """A function that applies `math.<name>` to arrays whose length is a multiple of `lanes`."""
    symbol, definitions = vecmath.define(name, element, lanes)
    scalar = {"f32": "float", "f64": "double"}[element]
    type_ = scalar if lanes == 1 else f"<{lanes} x {scalar}>"
    loop = f"""
define void @map(ptr %from, ptr %to, i64 %count) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %x_at = getelementptr {scalar}, ptr %from, i64 %i
  %y_at = getelementptr {scalar}, ptr %to, i64 %i
  %x = load {type_}, ptr %x_at, align 4
  %y = call {type_} @{symbol}({type_} %x)
  store {type_} %y, ptr %y_at, align 4
  %next = add i64 %i, {lanes}
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""
    library = runtime.load([jit.compile_object("\n".join(definitions) + loop, machine)], ["map"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

    def apply(x):
        assert x.size and x.size % lanes == 0
        y = np.empty_like(x)
        signature(library.address("map"))(x.ctypes.data, y.ctypes.data, x.size)
        return y

    return apply


def documented_bound(name):
    page = (ROOT / "docs" / "numerics.md").read_text()
    return float(re.search(rf"^\| `{name}` \| ([\d.]+) \|", page, re.M)[1])


@pytest.fixture(scope="module")
def sample():
    random = np.random.default_rng(0)
    small = [0, 1e-45, 2**-126, 2**-25, 0.5, 1, 2, np.pi / 2, np.pi, 3.92, 9, 20]
    large = [87.33655, 88.72284, 89, 103.97208, 104, 126, 128, 149, 150, 2**24, 3.4028235e38]
    edges = np.array([*small, *large, np.inf, np.nan], np.float32)
    near_edges = (edges.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).ravel()
    values = np.concatenate(
        [
            near_edges.view(np.float32),
            -near_edges.view(np.float32),
            random.integers(0, 1 << 32, 50_000, np.uint32).view(np.float32),
            *(random.uniform(-high, high, 30_000).astype(np.float32) for high in (2, 11, 160)),
        ]
    )
    return values[: len(values) // 48 * 48]


@pytest.mark.parametrize("machine", [HOST, OLDEST], ids=["host", "oldest"])
@pytest.mark.parametrize("name", TOOL["OWN"])
def test_error_is_within_the_documented_bound(sample, name, machine):
    exact = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(sample.astype("f8"))
    errors = ulps(mapper(name, "f32", 8, machine)(sample), exact)
    assert errors.max() <= documented_bound(name), sample[errors.argmax()]


@pytest.mark.parametrize("name", TOOL["OWN"])
def test_lane_count_changes_no_result(sample, name):
    one, *others = (mapper(name, "f32", lanes, HOST)(sample) for lanes in (1, 3, 16))
    for other in others:
        np.testing.assert_array_equal(other, one)


@pytest.mark.parametrize("machine", [HOST, OLDEST], ids=["host", "oldest"])
@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("exp", [-np.inf, -1e30, -104, 0], [0, 0, 0, 1]),
        ("exp2", range(-149, 128), [2.0**n for n in range(-149, 128)]),
        ("log2", [2.0**n for n in range(-149, 128)], range(-149, 128)),
        ("log10", [10.0**n for n in range(11)], range(11)),
        ("log", [1], [0]),
        ("tanh", [-np.inf, -10, 10, 1e30], [-1, -1, 1, 1]),
        ("erf", [-np.inf, -4, 4, 1e30], [-1, -1, 1, 1]),
        ("cos", [0, 1e-5], [1, 1]),
    ],
)
def test_exact_values(name, inputs, outputs, machine):
    assert list(mapper(name, "f32", 1, machine)(np.array(inputs, "f4"))) == list(outputs)


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name):
    x = np.linspace(-11, 11, 1 << 20, dtype=np.float32)
    assert np.abs(mapper(name, "f32", 8, HOST)(x)).max() == 1


REFERENCES = {
    "absf": abs,
    "ceil": math.ceil,
    "fma": lambda x, y, z: x * y + z,
    "powf": math.pow,
    "round": lambda x: math.floor(x + 0.5),
    "roundeven": round,
    "rsqrt": lambda x: x**-0.5,
}


@pytest.mark.parametrize(
    ("element", "scalar", "dtype"), [("f32", "float", "f4"), ("f64", "double", "f8")]
)
def test_every_function_computes_what_its_name_says(element, scalar, dtype):
    names, vector = sorted(vecmath.NAMES), f"<2 x {scalar}>"
    inputs = np.array([[0.5, 0.8125], [-1.75, 3], [4, 5], [1.5, 2.5]], dtype)
    definitions, lines, want = {}, [], []
    for row in range(len(inputs)):
        lines.append(f"%p{row} = getelementptr {vector}, ptr %in, i32 {row}")
        lines.append(f"%x{row} = load {vector}, ptr %p{row}, align 4")
    for index, name in enumerate(names):
        rows = {"atan2": [0, 1], "copysign": [0, 1], "powf": [0, 1], "fma": [0, 1, 2], "acosh": [3]}
        used = rows.get(name, [0])
        function = vecmath.define(name, element, 2)
        definitions |= dict.fromkeys(function.definitions)
        arguments = ", ".join(f"{vector} %x{row}" for row in used)
        lines.append(f"%{name} = call {vector} @{function.symbol}({arguments})")
        lines.append(f"%{name}.at = getelementptr {vector}, ptr %out, i32 {index}")
        lines.append(f"store {vector} %{name}, ptr %{name}.at, align 4")
        want.append([*map(REFERENCES.get(name) or getattr(math, name), *inputs[used].tolist())])
    ir = "\n".join([*definitions, "define void @f(ptr %in, ptr %out) {", *lines, "ret void }"])
    library = runtime.load([jit.compile_object(ir, HOST)], ["f"])
    got = np.empty((len(names), 2), dtype)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("f"))
    function(inputs.ctypes.data, got.ctypes.data)
    np.testing.assert_allclose(got, want, rtol=5 * np.finfo(dtype).eps)
    for arch in "avx512", "neon":
        assert jit.compile_object(ir, target.named(arch)).startswith(b"\x7fELF")
