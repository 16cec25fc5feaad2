"""The ops that only hand-written programs use, against the interpreter."""

import numpy as np
import pytest
from native import agree, function, native

import terrace

V, W, ROW = "vector<3x6xi32>", "vector<6xi32>", "vector<3xi32>"
GRID = np.arange(18, dtype=np.int32).reshape(3, 6) * 7 % 11 - 5
MASK = GRID > -2


def test_slices_and_casts_of_vectors():
    part, unit = "vector<2x3xi32>", "strides = [1, 1]"
    window = f"{{offsets = [1, 2], sizes = [2, 3], {unit}}}"
    text = function(
        f"%v: {V}, %w: {W}",
        (f"vector.extract_strided_slice %v {window} : {V} to {part}", part),
        (f"vector.insert_strided_slice %r0, %v {{offsets = [0, 3], {unit}}} : {part} into {V}", V),
        (f"vector.interleave %w, %w : {W} -> vector<12xi32>", "vector<12xi32>"),
        f"%even, %odd = vector.deinterleave %w : {W} -> {ROW}",
        f"%e:3 = vector.to_elements %even : {ROW}",
        (f"vector.insert %e#2, %odd[0] : i32 into {ROW}", ROW),
        (f"vector.bitcast %v : {V} to vector<3x3xi64>", "vector<3x3xi64>"),
        (f"vector.bitcast %w : {W} to vector<24xi8>", "vector<24xi8>"),
        ("vector.constant_mask [2, 5] : vector<3x6xi1>", "vector<3x6xi1>"),
    )
    agree(text, [GRID, GRID[1]])


@pytest.mark.parametrize("kind", ["add", "minsi", "maxui", "and"])
def test_reductions_scans_and_masks(kind):
    across = f"vector.multi_reduction <{kind}>, %v, %row [1] : {V} to {ROW}"
    down = f"vector.multi_reduction <{kind}>, %v, %w [0] : {V} to {W}"
    outer = f"vector.outerproduct %row, %w, %v {{kind = #vector.kind<{kind}>}} : {ROW}, {W}"
    scan = f"vector.scan <{kind}>, %v,"
    text = function(
        f"%v: {V}, %w: {W}, %row: {ROW}, %m: vector<3x6xi1>",
        *[(across, ROW), (down, W), (outer, V)],
        *[
            (f"vector.mask %m {{ {op} }} : vector<3x6xi1> -> {type}", type)
            for op, type in [(across, ROW), (down, W), (outer, V)]
        ],
        f"%a, %b = {scan} %row {{inclusive = false, reduction_dim = 1}} : {V}, {ROW}",
        f"%c, %d = {scan} %w {{inclusive = true, reduction_dim = 0}} : {V}, {W}",
        *[(f"arith.addi %{x}, %{x} : {t}", t) for x, t in zip("abcd", (V, ROW, V, W), strict=True)],
    )
    agree(text, [GRID, GRID[2], GRID[:, 1], MASK])


def test_masked_and_scattered_accesses():
    memref, mask = "memref<3x6xi32>", "vector<7xi1>"
    v = "vector<7xi32>"
    text = function(
        f"%a: {memref}, %b: {memref}, %m: {mask}, %i: {v}",
        (f"vector.load %a[%c1, %c1] : {memref}, vector<2x5xi32>", "vector<2x5xi32>"),
        (f"vector.maskedload %a[%c1, %c0], %m, %i : {memref}, {mask}, {v} into {v}", v),
        (f"vector.expandload %a[%c2, %c1], %m, %i : {memref}, {mask}, {v} into {v}", v),
        (f"vector.gather %a[%c0, %c0] [%i], %m, %i : {memref}, {v}, {mask}, {v} into {v}", v),
        f"vector.store %r0, %a[%c0, %c0] : {memref}, vector<2x5xi32>",
        f"vector.maskedstore %b[%c0, %c0], %m, %r3 : {memref}, {mask}, {v}",
        f"vector.compressstore %b[%c1, %c1], %m, %r1 : {memref}, {mask}, {v}",
        f"vector.scatter %b[%c2, %c0] [%i], %m, %r2 : {memref}, {v}, {mask}, {v}",
    )
    enabled, far = np.bool_([1, 0, 1, 1, 0, 1, 0]), 1 << 30
    agree(text, [GRID, -GRID, enabled, np.int32([5, far, 0, 3, -far, 1, far])])


def test_affine_loops_and_parallel_reductions():
    memref = "memref<3x6xi32>"
    text = function(
        f"%a: {memref}, %n: index, %zero: i32",
        (
            f"""affine.for %i = 1 to min affine_map<()[n] -> (n, 6)>()[%n] step 2
                iter_args(%t = %zero) -> i32 {{
              %x = affine.load %a[%i floordiv 2, %i] : {memref}
              %y = affine.if affine_set<(i) : (i - 2 >= 0)>(%i) -> i32 {{
                affine.yield %x : i32
              }} else {{
                affine.store %t, %a[2, %i - 1] : {memref}
                affine.yield %zero : i32
              }}
              %sum = arith.addi %t, %y : i32
              affine.yield %sum : i32
            }}""",
            "i32",
        ),
        (
            f"""affine.parallel (%i, %j) = (0, 1) to (3, 6) reduce ("mins") -> i32 {{
              %x = affine.load %a[%i, %j] : {memref}
              affine.yield %x : i32
            }}""",
            "i32",
        ),
        (
            f"""scf.parallel (%i, %j) = (%c0, %c0) to (%c3, %c3) step (%c1, %c2)
                init (%zero) -> i32 {{
              %x = memref.load %a[%i, %j] : {memref}
              scf.reduce(%x : i32) {{
              ^bb0(%p: i32, %q: i32):
                %sum = arith.addi %p, %q : i32
                scf.reduce.return %sum : i32
              }}
            }}""",
            "i32",
        ),
        "%d:3 = affine.delinearize_index %n into (3, 2) : index, index, index",
        ("affine.linearize_index [%d#2, %d#1, %d#0] by (2, 3, 7) : index", "index"),
        ("index.ceildivs %n, %c3", "index"),
    )
    agree(text, *([GRID, n, 0] for n in (0, 4, 23)))


def test_wide_products_and_classes_of_floats():
    v, f, bits = "vector<3xi64>", "vector<5xf16>", "vector<3xi1>"
    classes = "isnan", "isinf", "isfinite", "isnormal"
    text = function(
        f"%x: {v}, %y: {v}, %f: {f}",
        f"%sum, %carry = arith.addui_extended %x, %y : {v}, {bits}",
        f"%low, %high = arith.mulsi_extended %x, %y : {v}",
        f"%l, %h = arith.mului_extended %x, %y : {v}",
        (f"arith.select %carry, %high, %h : {bits}, {v}", v),
        *[(f"math.{name} %f : {f}", "vector<5xi1>") for name in classes],
    )
    floats = np.float16([0, 1e-5, 1, np.inf, np.nan])
    agree(text, [np.int64([-3, -3, 2**40]), np.int64([2, 2**62, 2**40]), floats])


def test_reallocation_and_transposed_views():
    turned = "memref<6x3xi32, strided<[1, 6]>>"
    text = function(
        "%a: memref<3x6xi32>, %x: i32",
        (f"memref.transpose %a (i, j) -> (j, i) : memref<3x6xi32> to {turned}", turned),
        "%small = memref.alloc() : memref<2xi32>",
        "memref.store %x, %small[%c1] : memref<2xi32>",
        "%big = memref.realloc %small (%c3) : memref<2xi32> to memref<?xi32>",
        ("memref.load %big[%c1] : memref<?xi32>", "i32"),
    )
    agree(text, [GRID, 8])


def test_clones_fills_and_loops_that_are_no_launch():
    grid, turned = "memref<3x6xi32>", "memref<6x3xi32, strided<[1, 6]>>"
    loose = "memref<6x3xi32, strided<[?, ?], offset: ?>>"
    text = function(
        f"%a: {grid}, %x: i32",
        f"%t = memref.transpose %a (i, j) -> (j, i) : {grid} to {turned}",
        f"%loose = memref.cast %t : {turned} to {loose}",
        (f"bufferization.clone %loose : {loose} to {loose}", loose),
        f"%any = memref.cast %t : {turned} to memref<*xi32>",
        ("bufferization.clone %any : memref<*xi32> to memref<*xi32>", "memref<*xi32>"),
        "%token = gpu.wait async",
        f"%filled = gpu.memset async [%token] %t, %x : {turned}, i32",
        "gpu.wait [%filled]",
        ("memref.atomic_rmw assign %x, %r2[%c1, %c2] : (i32, LOOSE) -> i32", "i32"),
        f"""scf.forall (%i) = (1) to (6) step (2) {{
          %n = arith.index_cast %i : index to i32
          memref.store %n, %a[%c1, %i] : {grid}
        }}""",
    )
    agree(text.replace("LOOSE", loose), [GRID, 77])


def test_index_ops_and_rare_arithmetic():
    text = function(
        "%n: index, %p: i1, %q: i1, %x: f32",
        ("index.constant -9", "index"),
        ("index.cmp ult(%n, %r0)", "i1"),
        ("index.bool.constant true", "i1"),
        ("index.sizeof", "index"),
        ("arith.floordivsi %p, %q : i1", "i1"),
        ("affine.apply affine_map<(d) -> (d ceildiv 2 + d floordiv 2)>(%r0)", "index"),
        "%two = arith.constant 2.0 : f32",
        ("math.powf %x, %two : f32", "f32"),
        "%sin, %cos = math.sincos %x : f32",
        ("arith.subf %sin, %cos : f32", "f32"),
    )
    agree(text, [3, False, True, 0.0], [-1, False, True, -0.0])


def test_gathers_under_masks_and_memrefs_of_vectors():
    memref, mask, rows = "memref<3x6xi32>", "vector<3xi1>", f"memref<{V}>"
    gather = (
        f"vector.gather %a[%c1, %c0] [%i], %all, %i : {memref}, {ROW}, {mask}, {ROW} into {ROW}"
    )
    text = function(
        f"%a: {memref}, %m: {mask}, %i: {ROW}, %v: {V}",
        f"%all = arith.constant dense<true> : {mask}",
        (gather, ROW),
        (f"vector.mask %m {{ {gather} }} : {mask} -> {ROW}", ROW),
        f"%whole = vector.type_cast %a : {memref} to {rows}",
        (f"vector.load %whole[] : {rows}, {V}", V),
        (f"vector.outerproduct %i, %r1 : {ROW}, {ROW}", "vector<3x3xi32>"),
        (f"vector.extract %v[0] : {W} from {V}", W),
        (f"vector.insert %r6, %r4[2] : {W} into {V}", V),
    )
    agree(text, [GRID, np.bool_([1, 0, 1]), np.int32([5, 0, 3]), -GRID])


def test_the_coordinates_of_clusters():
    text = function(
        "%out: memref<6x3xindex>",
        "%c6 = arith.constant 6 : index",
        """gpu.launch clusters(%cx, %cy, %cz) in (%kx = %c2, %ky = %c1, %kz = %c1)
            blocks(%bx, %by, %bz) in (%gx = %c6, %gy = %c1, %gz = %c1)
            threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
          %id = gpu.cluster_id x
          %own = gpu.cluster_block_id x
          %count = gpu.cluster_dim x
          gpu.barrier
          memref.store %id, %out[%bx, %c0] : memref<6x3xindex>
          memref.store %own, %out[%bx, %c1] : memref<6x3xindex>
          memref.store %count, %out[%bx, %c2] : memref<6x3xindex>
          gpu.terminator
        }""",
    )
    native(text.replace("return  :", "return"))(out := np.zeros((6, 3), np.int64))
    assert out.tolist() == [[block // 2, block % 2, 3] for block in range(6)]


def test_switches_and_function_values():
    agree(
        """
    func.func private @twice(%x: i32) -> i32 {
      %y = arith.addi %x, %x : i32
      return %y : i32
    }
    func.func @main(%x: i32) -> i32 {
      %f = func.constant @twice : (i32) -> i32
      %y = func.call_indirect %f(%x) : (i32) -> i32
      cf.switch %x : i32, [default: ^done(%x : i32), -1: ^done(%y : i32), 3: ^done(%y : i32)]
    ^done(%r: i32):
      return %r : i32
    }""",
        [-1],
        [2],
        [3],
    )


def test_atomics_lose_no_update():
    text = """
    func.func @main(%n: index, %sums: memref<2xf32>, %top: memref<index>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %one = arith.constant 1.0 : f32
      %bytes = arith.constant 8 : i32
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %c1, %gz = %c1)
                 threads(%tx, %ty, %tz) in (%sx = %c2, %sy = %c1, %sz = %c1)
                 dynamic_shared_memory_size %bytes {
        %raw = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
        %cell = memref.view %raw[%c0][] : memref<?xi8, #gpu.address_space<workgroup>>
          to memref<2xf32, #gpu.address_space<workgroup>>
        memref.store %one, %cell[%tx] : memref<2xf32, #gpu.address_space<workgroup>>
        %step = memref.load %cell[%tx] : memref<2xf32, #gpu.address_space<workgroup>>
        %a = memref.atomic_rmw addf %step, %sums[%c0] : (f32, memref<2xf32>) -> f32
        %b = memref.generic_atomic_rmw %sums[%c1] : memref<2xf32> {
        ^bb0(%old: f32):
          %new = arith.subf %old, %one : f32
          memref.atomic_yield %new : f32
        }
        %id = gpu.global_id x
        %last = arith.addi %n, %n : index
        %next = arith.addi %id, %c1 : index
        %is_last = arith.cmpi eq, %next, %last : index
        scf.if %is_last {
          memref.store %id, %top[] : memref<index>
        }
        gpu.terminator
      }
      return
    }"""
    run, sums, top = native(text, threads=4), np.zeros(2, np.float32), np.array(0)
    run(100_000, sums, top)
    assert (sums.tolist(), top) == ([200_000, -200_000], 199_999)
    with pytest.raises(terrace.ExecutionError, match="a size is negative"):
        run(-1, sums, top)


def test_both_targets_print_the_same(capsys):
    text = r"""
    func.func private @printMemrefI32(memref<*xi32>)
    func.func @main(%a: memref<3x6xi32>, %v: vector<2x3xbf16>, %b: i1, %x: f64) {
      %part = memref.subview %a[1, 2] [2, 2] [1, 2]
        : memref<3x6xi32> to memref<2x2xi32, strided<[6, 2], offset: 8>>
      %any = memref.cast %part : memref<2x2xi32, strided<[6, 2], offset: 8>> to memref<*xi32>
      func.call @printMemrefI32(%any) : (memref<*xi32>) -> ()
      vector.print %v : vector<2x3xbf16>
      vector.print %b : i1 punctuation <comma>
      vector.print str "100%\22"
      gpu.printf "%.2f\n", %x : f64
      return
    }"""
    printed = []
    for target in "cpu", "reference":
        run = terrace.compile(terrace.parse(text), target=target)
        run(GRID, np.full((2, 3), 0x4020, np.uint16), True, 0.25)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "offset = 8" in printed[0] and printed[0].endswith('2.5 ) )\n1, 100%"0.25\n')


def test_a_clamp_whose_bounds_cross_gives_what_folding_it_would():
    text = """
    func.func @main(%x: f32, %low: f32, %high: f32) -> f32 {
      %r = math.clampf %x to [%low, %high] : f32
      return %r : f32
    }"""
    agree(text, (5.0, 1.0, 2.0), (5.0, 2.0, 1.0))
