"""Vector ops and transfers against the interpreter, and the instructions of a register tile."""

import ctypes
import itertools
import mmap
import re

import numpy as np
import pytest
from native import agree, function, native, outlined

import terrace
from terrace import target
from terrace.backends.cpu import jit, link
from terrace.backends.cpu.binary import kernel_sources
from terrace.backends.cpu.emit import contract


def vector(*shape, of="f32"):
    return f"vector<{'x'.join(map(str, [*shape, of]))}>"


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize(
    "shape", [(4, 4), (8, 8), (16, 16), (6, 16), (16, 3), (5, 1), (2, 7), (3, 4, 5)]
)
def test_transposes(shape):
    ops = []
    for order in itertools.permutations(range(len(shape))):
        result = vector(*(shape[dim] for dim in order))
        ops.append((f"vector.transpose %v, {list(order)} : {vector(*shape)} to {result}", result))
    data = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    agree(function(f"%v: {vector(*shape)}", *ops), [data])


def test_rearrangements():
    v, row = vector(3, 4), vector(4)
    text = function(
        f"%v: {v}, %w: {row}, %s: f32, %i: index",
        (f"vector.shape_cast %v : {v} to {vector(2, 6)}", vector(2, 6)),
        (f"vector.shape_cast %v : {v} to {vector(12, 1)}", vector(12, 1)),
        (f"vector.shape_cast %v : {v} to {vector(12)}", vector(12)),
        (f"vector.broadcast %r1 : {vector(12, 1)} to {vector(2, 12, 3)}", vector(2, 12, 3)),
        (f"vector.broadcast %s : f32 to {vector()}", vector()),
        (f"vector.shuffle %w, %r2 [15, 0, 3, 4, 4] : {row}, {vector(12)}", vector(5)),
        (f"vector.shuffle %v, %v [5, 0] : {v}, {v}", vector(2, 4)),
        (f"vector.extract %v[%i] : {row} from {v}", row),
        (f"vector.extract %v[1, %i] : f32 from {v}", "f32"),
        (f"vector.extract %r3[1] : {vector(12, 3)} from {vector(2, 12, 3)}", vector(12, 3)),
        (f"vector.extract %r1[%i, 0] : f32 from {vector(12, 1)}", "f32"),
        (f"vector.insert %w, %v[%i] : {row} into {v}", v),
        (f"vector.insert %s, %v[%i, 3] : f32 into {v}", v),
        (f"vector.insert %s, %w[1] : f32 into {row}", row),
        (f"vector.from_elements %s, %r8, %r10, %s : {vector(2, 2)}", vector(2, 2)),
        ("vector.step : vector<5xindex>", "vector<5xindex>"),
        ("vector.create_mask %i, %i : vector<3x4xi1>", "vector<3x4xi1>"),
    )
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    agree(text, *([data, -data[1], 0.5, i] for i in range(3)))


@pytest.mark.parametrize("lanes", [1, 5, 24, 30])
def test_reductions(lanes):
    kinds = {"f32": "add maximumf minnumf", "i32": "add mul xor maxui minsi"}
    ops = [
        (f"vector.reduction <{kind}>, %{t} : {vector(lanes, of=t)} into {t}", t)
        for t in kinds
        for kind in kinds[t].split()
    ]
    ops.append((f"vector.reduction <add>, %f32, %r1 : {vector(lanes)} into f32", "f32"))
    text = function(f"%f32: {vector(lanes)}, %i32: {vector(lanes, of='i32')}", *ops)
    integers = numbers(lanes, dtype=np.int32) | 1
    agree(text, [numbers(lanes), integers])
    uneven = np.random.default_rng(0).normal(size=lanes).astype(np.float32)
    agree(text, [uneven, integers], strict=True)


def contraction(lhs, rhs, acc):
    maps = ", ".join(f"affine_map<(m, n, k) -> ({', '.join(dims)})>" for dims in (lhs, rhs, acc))
    kinds = ", ".join('"parallel"' if dim in acc else '"reduction"' for dim in "mnk")
    return f"vector.contract {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"


@pytest.mark.parametrize("dims", ["mk kn mn", "km nk nm", "mnk nk m", "mnk knm "])
@pytest.mark.parametrize(("narrow", "wide"), [("f32", "f32"), ("f16", "f32"), ("i8", "i32")])
def test_contractions(dims, narrow, wide):
    check_contraction(dims, narrow, wide)


@pytest.mark.parametrize("case", [("km nk nm", "f16", "f32"), ("mnk knm ", "i8", "i32")])
def test_contractions_as_loops(case, monkeypatch):
    monkeypatch.setattr(contract, "_MOST_UNROLLED", 1)
    check_contraction(*case)


def read_and_contract():
    a, b, c = vector(2, 4), vector(4, 3), vector(2, 3)
    product = f"{contraction('mk', 'kn', 'mn')} %a, %b, %c : {a}, {b} into {c}"
    return f"""func.func @main(%in: memref<2x4xf32>, %b: {b}, %c: {c}, %pad: f32) -> {c} {{
      %c0 = arith.constant 0 : index
      %a = vector.transfer_read %in[%c0, %c0], %pad {{in_bounds = [true, true]}}
        : memref<2x4xf32>, {a}
      %r = {product}
      return %r : {c}
    }}"""


def test_a_contraction_as_loops_of_what_was_just_read(monkeypatch):
    monkeypatch.setattr(contract, "_MOST_UNROLLED", 1)
    agree(read_and_contract(), [numbers(2, 4), numbers(4, 3), numbers(2, 3), 0.0])


def test_a_contraction_as_loops_reads_its_operands_by_rows(monkeypatch):
    monkeypatch.setattr(contract, "_MOST_UNROLLED", 1)
    compilation = outlined(read_and_contract())
    assert "insertelement" not in link.Layout(compilation.module, compilation.context).host_text()


def test_only_the_last_of_some_unrolled_trips_reads_past_the_end():
    a, b, c = vector(2, 4), vector(4, 4), vector(2, 4)
    text = f"""func.func @main(%in: memref<2x6xf32>, %b: {b}, %c: {c}, %pad: f32) -> {c} {{
      %c0 = arith.constant 0 : index
      %c4 = arith.constant 4 : index
      %c8 = arith.constant 8 : index
      %r = scf.for %k = %c0 to %c8 step %c4 iter_args(%sum = %c) -> {c} {{
        %a = vector.transfer_read %in[%c0, %k], %pad : memref<2x6xf32>, {a}
        %next = {contraction("mk", "kn", "mn")} %a, %b, %sum : {a}, {b} into {c}
        scf.yield %next : {c}
      }} {{terrace.unroll = 2}}
      return %r : {c}
    }}"""
    agree(text, [numbers(2, 6), numbers(4, 4), numbers(2, 4), 1.0])


def test_a_masked_contraction_as_loops(monkeypatch):
    monkeypatch.setattr(contract, "_MOST_UNROLLED", 1)
    a, b, c, m = vector(2, 3), vector(3, 4), vector(4, 2), vector(2, 4, 3, of="i1")
    product = f"{contraction('mk', 'kn', 'nm')} %a, %b, %c : {a}, {b} into {c}"
    masked = f"vector.mask %m {{ {product} }} : {m} -> {c}"
    text = function(f"%a: {a}, %b: {b}, %c: {c}, %m: {m}", (masked, c))
    agree(text, [numbers(2, 3), numbers(3, 4), numbers(4, 2), numbers(2, 4, 3) > 0])


@pytest.mark.parametrize("layout", ["", ", strided<[?]>"])
def test_a_very_wide_masked_access(layout):
    memref, v = f"memref<?xi8{layout}>", vector(512, of="i8")
    text = f"""func.func @main(%m: {memref}, %i: index, %pad: i8) -> {v} {{
      %c0 = arith.constant 0 : index
      %x = vector.transfer_read %m[%i], %pad : {memref}, {v}
      vector.transfer_write %x, %m[%c0] : {v}, {memref}
      return %x : {v}
    }}"""
    agree(text, [numbers(300, dtype=np.int8), 7, 99], [numbers(600, dtype=np.int8), 3, 99])


def check_contraction(dims, narrow, wide):
    dtypes = {"f32": np.float32, "f16": np.float16, "i8": np.int8, "i32": np.int32}
    shapes = [[{"m": 3, "n": 5, "k": 2}[dim] for dim in each] for each in dims.split(" ")]
    a, b = (vector(*shape, of=narrow) for shape in shapes[:2])
    c = vector(*shapes[2], of=wide) if shapes[2] else wide
    op = f"{contraction(*dims.split(' '))} %a, %b, %c : {a}, {b} into {c}"
    types = narrow, narrow, wide
    arguments = [numbers(*s, dtype=dtypes[t]) for s, t in zip(shapes, types, strict=True)]
    agree(function(f"%a: {a}, %b: {b}, %c: {c}", (op, c)), arguments)


@pytest.mark.parametrize("layout", ["", ", strided<[?, ?, ?], offset: ?>"])
@pytest.mark.parametrize(
    ("results", "shape", "mask"),
    [
        ("b, c", (3, 5), (3, 5)),
        ("c, b", (4, 3), (3, 4)),
        ("a, b", (2, 3), (2, 3)),
        ("b, c", (3, 1), (3, 1)),
        ("c, 0, a", (4, 2, 3), (3, 4)),
        ("b, 0", (3, 4), (3,)),
    ],
)
def test_transfers(results, shape, mask, layout):
    v, m, memref = vector(*shape), vector(*mask, of="i1"), f"memref<?x?x?xf32{layout}>"
    inside = [str(dim == "0").lower() for dim in results.split(", ")]
    attributes = f"permutation_map = affine_map<(a, b, c) -> ({results})>, in_bounds = "
    checked = f"{{{attributes}[{', '.join(inside)}]}}"
    trusted = f"{{{attributes}[{', '.join(['true'] * len(shape))}]}}"
    writes = f"""
      vector.transfer_write %y, %out[%i, %i, %i], %mask {checked} : {v}, {memref}
      vector.transfer_write %x, %in[%c0, %c0, %c0] {trusted} : {v}, {memref}"""
    text = f"""
    func.func @main(%in: {memref}, %out: {memref}, %mask: {m}, %i: index) -> ({v}, {v}, {v}) {{
      %c0 = arith.constant 0 : index
      %pad = arith.constant 77.0 : f32
      %x = vector.transfer_read %in[%i, %i, %i], %pad {checked} : {memref}, {v}
      %y = vector.transfer_read %in[%c0, %c0, %c0], %pad {trusted} : {memref}, {v}
      %z = vector.transfer_read %in[%i, %i, %i], %pad, %mask {checked} : {memref}, {v}
      {"" if "0" in results else writes}
      return %x, %y, %z : {v}, {v}, {v}
    }}"""
    data = np.arange(100, dtype=np.float32).reshape(4, 5, 5)
    agree(text, *([data, -data, numbers(*mask) > -3, i] for i in (0, 3)))


@pytest.mark.parametrize(
    ("results", "mask", "wanted"),
    [
        ("i, j", [[1, 0], [0, 1]], [[0, -1], [-1, 5]]),
        ("j, i", [[1, 1, 0], [0, 0, 1]], [[0, -1], [1, -1], [-1, 6]]),
        ("i, 0", [0, 1], [[-1, -1, -1], [4, 4, 4]]),
        ("0, j", [1, 0, 1], [[0, -1, 2], [0, -1, 2]]),
    ],
)
def test_a_passthru_fills_the_lanes_that_a_turned_read_leaves_out(results, mask, wanted):
    v, m = vector(*np.shape(wanted)), vector(*np.shape(mask), of="i1")
    read = f"""vector.transfer_read %a[%c0, %c0], %pad {{in_bounds = [true, true],
      permutation_map = affine_map<(i, j) -> ({results})>}} : memref<3x4xf32>, {v}"""
    run = native(f"""func.func @main(%a: memref<3x4xf32>, %m: {m}, %pad: f32) -> {v} {{
      %c0 = arith.constant 0 : index
      %other = arith.constant dense<-1.0> : {v}
      %r = vector.mask %m, %other {{ {read} }} : {m} -> {v}
      return %r : {v}
    }}""")
    assert run(np.arange(12, dtype=np.float32).reshape(3, 4), np.bool_(mask), 7).tolist() == wanted


@pytest.mark.parametrize(("type", "lanes"), [("f32", 3), ("f32", 7), ("f32", 13), ("i8", 5)])
def test_no_access_goes_past_the_last_element(type, lanes):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    data = pages[: mmap.PAGESIZE].view(np.float32 if type == "f32" else np.int8)[-lanes:]
    data[:] = range(lanes)
    memref, exact, wide = f"memref<?x{type}>", vector(lanes, of=type), vector(16, of=type)
    native(f"""
    func.func @main(%m: {memref}, %pad: {type}) {{
      %c0 = arith.constant 0 : index
      %x = vector.transfer_read %m[%c0], %pad {{in_bounds = [true]}} : {memref}, {exact}
      %y = arith.add{type[0]} %x, %x : {exact}
      vector.transfer_write %y, %m[%c0] {{in_bounds = [true]}} : {exact}, {memref}
      %z = vector.transfer_read %m[%c0], %pad : {memref}, {wide}
      %w = arith.add{type[0]} %z, %z : {wide}
      vector.transfer_write %w, %m[%c0] : {wide}, {memref}
      return
    }}""")(data, 0)
    assert data.tolist() == [4 * i for i in range(lanes)]


def register_tile(rows, columns, depth=1):
    a, b, c = f"memref<{rows}x?xf32>", f"memref<?x{columns}xf32>", f"memref<{rows}x{columns}xf32>"
    x, y, z = vector(rows, depth), vector(depth, columns), vector(rows, columns)
    inside = "{in_bounds = [true, true]}"
    return f"""
    func.func @main(%a: {a}, %b: {b}, %c: {c}) {{
      %one = arith.constant 1 : index
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %one, %gy = %one, %gz = %one)
                 threads(%tx, %ty, %tz) in (%sx = %one, %sy = %one, %sz = %one) {{
        %c0 = arith.constant 0 : index
        %step = arith.constant {depth} : index
        %pad = arith.constant 0.0 : f32
        %n = memref.dim %b, %c0 : {b}
        %start = vector.transfer_read %c[%c0, %c0], %pad {inside} : {c}, {z}
        %sum = scf.for %k = %c0 to %n step %step iter_args(%acc = %start) -> {z} {{
          %x = vector.transfer_read %a[%c0, %k], %pad {inside} : {a}, {x}
          %y = vector.transfer_read %b[%k, %c0], %pad {inside} : {b}, {y}
          %next = {contraction("mk", "kn", "mn")} %x, %y, %acc : {x}, {y} into {z}
          scf.yield %next : {z}
        }} {{terrace.unroll = 4 : i64}}
        vector.transfer_write %sum, %c[%c0, %c0] {inside} : {z}, {c}
        gpu.terminator
      }}
      return
    }}"""


def test_an_unrolled_tile_runs_every_trip():
    calls = [[numbers(6, k), numbers(k, 16), numbers(6, 16)] for k in (0, 1, 3, 4, 5, 11)]
    agree(register_tile(6, 16), *calls)


@pytest.mark.parametrize(
    ("arch", "rows", "columns", "depth"),
    [
        ("avx2", 6, 16, 1),
        ("avx2", 4, 24, 1),
        ("avx2", 6, 16, 2),
        ("avx512", 6, 64, 1),
        ("neon", 8, 12, 1),
    ],
)
def test_a_register_tile_neither_spills_nor_shuffles(arch, rows, columns, depth):
    compilation = outlined(register_tile(rows, columns, depth).replace("?", "256"), arch=arch)
    (source,) = kernel_sources(compilation.module, compilation.context).values()
    machine = target.named(arch)
    blocks = re.split(r"\n\.LBB\w+:|\n\t(?:j\w+|b\.\w+)\t", jit.assembly(source, machine))
    loop = max(blocks, key=lambda block: len(re.findall("vfmadd|fmla", block)))
    registers = rows * columns * 4 // machine.vector_bytes
    assert len(re.findall("vfmadd|fmla", loop)) == 4 * depth * registers
    assert not re.findall(r".*(?:mm.*%rsp|%rsp.*mm|q\d+, \[sp|vperm|vshuf).*", loop)
    if arch != "neon":
        assert len(re.findall(r"vbroadcastss\t\S*\(", loop)) == 4 * depth * rows


def test_a_masked_reduction_of_unsigned_numbers():
    reduce = "vector.reduction <minui>, %v : vector<4xui8> into ui8"
    masked = f"vector.mask %m {{ {reduce} }} : vector<4xi1> -> ui8"
    run = native(function("%v: vector<4xui8>, %m: vector<4xi1>", (masked, "ui8")))
    assert run(np.uint8([1, 200, 250, 3]), np.bool_([0, 1, 1, 0])) == 200


def test_lanes_that_are_masked_off_keep_the_sign_of_a_zero_sum():
    text = """
    func.func @main(%v: vector<4xf32>, %mask: vector<4xi1>, %acc: f32) -> (f32, f32) {
      %0 = vector.mask %mask { vector.reduction <add>, %v, %acc : vector<4xf32> into f32 }
        : vector<4xi1> -> f32
      %1 = vector.mask %mask { vector.reduction <add>, %v : vector<4xf32> into f32 }
        : vector<4xi1> -> f32
      return %0, %1 : f32, f32
    }"""
    zeros = np.full(4, -0.0, np.float32)
    agree(text, *((zeros, np.arange(4) < count, zeros[0]) for count in (0, 2, 4)))


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    "op", ["%r = vector.transfer_read %m[%i], %x : M, V", "vector.transfer_write %v, %m[%i] : V, M"]
)
def test_a_transfer_that_changes_the_element_type_is_refused(op, target):
    text = f"func.func @main(%m: M, %v: V, %i: index, %x: f32) {{ {op}\n return }}"
    module = terrace.parse(text.replace("M", "memref<8xf32>").replace("V", "vector<2xi64>"))
    with pytest.raises(terrace.Error, match="which has other elements"):
        terrace.compile(module, target=target)
