"""A checked program must fail an assertion just when the original would fault."""

import itertools
import random

import numpy as np
import pytest
from filechecked import transformed

from terrace.errors import ExecutionError
from terrace.interpreter import Interpreter

EDGES = [-(2**63), -1, 0, 1, 2, 3, 4, 5, 2**62, 2**63 - 1]


def assertions(module):
    return [op for op in module.walk() if op.name == "cf.assert"]


def function(arguments, body):
    return f"""
    #id = affine_map<(d0) -> (d0)>
    func.func @main({arguments}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %pad = arith.constant 0.0 : f32
      {body}
      return
    }}"""


def outcome(interpreter, arguments):
    try:
        interpreter.call("main", [np.array(x) for x in arguments])
    except ExecutionError as error:
        return "asserted" if error.message.startswith("assertion failed") else "trapped"
    return "ran"


def outcomes(text, cases):
    """Compare the program with its checked self on each case, and return what happened."""
    plain = Interpreter(transformed(text))
    checked = Interpreter(transformed(text, "insert-runtime-checks", "int-range-optimizations"))
    seen = set()
    for case in cases:
        seen.add(before := outcome(plain, case))
        assert outcome(checked, case) == ("ran" if before == "ran" else "asserted"), (text, case)
    return seen


def zeros(*shape):
    return np.zeros(shape, np.float32)


T, M = "tensor<?xf32>", "memref<?xf32>"
LANES = "vector<3xi1>, vector<3xf32>"
MASK = """%mask = vector.create_mask %j : vector<3xi1>
  %v = arith.constant dense<1.0> : vector<3xf32>
  %k = arith.constant dense<[1, -1, 2]> : vector<3xi32>
"""


@pytest.mark.parametrize(
    ("type", "body"),
    [
        (T, f"%r = tensor.extract %t[%i] : {T}"),
        (T, f"%r = tensor.insert %pad into %t[%i] : {T}"),
        (M, f"memref.store %pad, %t[%i] : {M}"),
        (T, f"%r = tensor.extract_slice %t[%i] [%j] [1] : {T} to {T}"),
        (T, f"%r = tensor.extract_slice %t[%i] [3] [%j] : {T} to tensor<3xf32>"),
        (T, f"%r = tensor.extract_slice %t[%i] [%j] [-2] : {T} to {T}"),
        (T, f"%r = tensor.extract_slice %t[%i] [%j] [4] : {T} to {T}"),
        (T, f"%r = tensor.insert_slice %t into %t[%i] [%j] [1] : {T} into {T}"),
        (M, f"%r = memref.subview %t[%i] [%j] [1] : {M} to memref<?xf32, strided<[1], offset: ?>>"),
        (T, f"%r = tensor.cast %t : {T} to tensor<4xf32>"),
        (T, f"%r = tensor.dim %t, %i : {T}"),
        (
            T,
            f"%r = tensor.expand_shape %t [[0, 1]] output_shape [%i, 4] : {T} into tensor<?x4xf32>",
        ),
        (T, "%r = arith.divui %i, %j : index"),
        (T, "%r = affine.apply affine_map<(d0)[s0] -> (d0 mod (s0 mod 4))>(%i)[%j]"),
        (T, "scf.for %k = %c0 to %c4 step %j {}"),
        (M, f"%r = vector.transfer_read %t[%i], %pad {{in_bounds = [true]}} : {M}, vector<3xf32>"),
        (M, f"%r = vector.transfer_read %t[%i], %pad : {M}, vector<3xf32>"),
        (M, f"%r = vector.load %t[%i] : {M}, vector<3xf32>"),
        (M, f"{MASK} vector.maskedstore %t[%i], %mask, %v : {M}, {LANES}"),
        (M, f"{MASK} vector.compressstore %t[%i], %mask, %v : {M}, {LANES}"),
        (M, f"{MASK} vector.scatter %t[%i] [%k], %mask, %v : {M}, vector<3xi32>, {LANES}"),
        (
            M,
            f"{MASK} %r = vector.transfer_read %t[%i], %pad, %mask {{in_bounds = [true]}}"
            f" : {M}, vector<3xf32>",
        ),
    ],
)
def test_a_fault_becomes_a_failed_assertion(type, body):
    text = function(f"%t: {type}, %i: index, %j: index", body)
    cases = itertools.product([zeros(0), zeros(4)], EDGES, EDGES)
    assert outcomes(text, cases) == {"ran", "trapped"}


GRID = "memref<?x?xf32>"
ROW = "memref<1x4xf32, strided<[?, 1], offset: ?>>"
TURNED = "memref<?x?xf32, strided<[1, ?]>>"
SQUARE = "%v = arith.constant dense<1.0> : vector<2x2xf32>\n"


@pytest.mark.parametrize(
    "body",
    [
        f"{SQUARE} vector.store %v, %m[%i, %j] : {GRID}, vector<2x2xf32>",
        f"""{SQUARE} %mask = vector.create_mask %c1, %c4 : vector<2x2xi1>
        vector.maskedstore %m[%i, %j], %mask, %v : {GRID}, vector<2x2xi1>, vector<2x2xf32>""",
        f"%r = vector.load %m[%i, %j] : {GRID}, vector<3xf32>",
        f"{MASK} vector.maskedstore %m[%i, %j], %mask, %v : {GRID}, {LANES}",
        f"{MASK} vector.compressstore %m[%i, %c4], %mask, %v : {GRID}, {LANES}",
        f"{MASK} vector.scatter %m[%i, %j] [%k], %mask, %v : {GRID}, vector<3xi32>, {LANES}",
        f"""{MASK} %row = memref.subview %m[1, 0] [1, 4] [1, 1] : {GRID} to {ROW}
        vector.maskedstore %row[%i, %c0], %mask, %v : {ROW}, {LANES}""",
        f"""{MASK} %turned = memref.transpose %m (a, b) -> (b, a) : {GRID} to {TURNED}
        vector.maskedstore %turned[%i, %c0], %mask, %v : {TURNED}, {LANES}""",
        f"""%mask = vector.create_mask %j : vector<3xi1>
        %r = vector.transfer_read %m[%c0, %i], %pad, %mask : {GRID}, vector<3xf32>""",
        f"""%any = memref.cast %m : {GRID} to memref<*xf32>
        %flat = memref.reinterpret_cast %m to offset: [0], sizes: [4], strides: [1]
          : {GRID} to memref<4xf32>
        %other = memref.cast %flat : memref<4xf32> to memref<*xf32>
        %first = arith.cmpi eq, %i, %j : index
        %one = arith.select %first, %any, %other : memref<*xf32>
        %r = memref.cast %one : memref<*xf32> to memref<3x?xf32>""",
    ],
)
def test_a_fault_in_two_dimensions_becomes_a_failed_assertion(body):
    text = function(f"%m: {GRID}, %i: index, %j: index", body)
    cases = itertools.product([zeros(3, 4)], EDGES, EDGES)
    assert outcomes(text, cases) == {"ran", "trapped"}


@pytest.mark.parametrize(
    "choice",
    [
        "arith.select %first, %a, %b : !view",
        "scf.if %first -> !view { scf.yield %a : !view } else { scf.yield %b : !view }",
    ],
)
def test_a_choice_between_views_may_reach_all_of_their_allocation(choice):
    body = f"""
    %a = memref.subview %m[%c0] [%c1] [1] : {M} to !view
    %b = memref.subview %m[%c1] [%c1] [1] : {M} to !view
    %first = arith.cmpi eq, %j, %c0 : index
    %one = {choice}
    %r = memref.reinterpret_cast %one to offset: [%i], sizes: [%c1], strides: [1] : !view to !view
    memref.store %pad, %r[%c0] : !view"""
    text = function(f"%m: {M}, %i: index, %j: index", body)
    text = "!view = memref<?xf32, strided<[1], offset: ?>>" + text
    assert outcomes(text, itertools.product([zeros(4)], range(-1, 6), [0, 1])) == {"ran", "trapped"}


@pytest.mark.parametrize("window", ["d0", "d0 * 2 + d1", "3 - d0", "d0 floordiv 2 + d0 mod 2"])
def test_structured_operands_must_fit(window):
    body = f"""
    %r = linalg.generic {{
        indexing_maps = [affine_map<(d0, d1) -> ({window})>, affine_map<(d0, d1) -> (d1)>,
                         affine_map<(d0, d1) -> (d0)>],
        iterator_types = ["parallel", "reduction"]}}
        ins(%a, %b : {T}, {T}) outs(%c : {T}) {{
    ^bb0(%x: f32, %y: f32, %z: f32):
      linalg.yield %x : f32
    }} -> {T}"""
    cases = itertools.product([zeros(n) for n in (0, 1, 2, 4, 5)], repeat=3)
    assert outcomes(function(f"%a: {T}, %b: {T}, %c: {T}", body), cases) == {"ran", "trapped"}


@pytest.mark.parametrize(
    "op",
    [
        "memref.cast %view : !view to memref<?x?xf32>",
        "memref.cast %view : !view to memref<?x?xf32, strided<[?, 2], offset: ?>>",
        "memref.collapse_shape %view [[0, 1]] : !view into memref<?xf32, strided<[?], offset: ?>>",
    ],
)
def test_a_claimed_layout_must_hold(op):
    body = f"""
    %view = memref.subview %m[%i, 0] [%rows, %columns] [1, %step] : memref<4x4xf32> to !view
    %r = {op}"""
    parameters = "%m: memref<4x4xf32>, %i: index, %rows: index, %columns: index, %step: index"
    text = "!view = memref<?x?xf32, strided<[4, ?], offset: ?>>" + function(parameters, body)
    cases = itertools.product([zeros(4, 4)], [0, 1], [1, 2], [1, 2, 4], [1, 2])
    assert outcomes(text, cases) == {"ran", "trapped"}


def assertions_alone(text):
    """The checked program without the ops that the interpreter cannot run on their own."""
    module = transformed(text, "insert-runtime-checks")
    for op in reversed(module.walk()):
        if "dma_" in op.name or "mma_" in op.name or "async" in op.name:
            op.erase()
    return Interpreter(module)


SHARED = "memref<4x8xf32, 3>"
MATRIX = '!gpu.mma_matrix<16x16xf32, "COp">'
DMA = f"memref.dma_start %m[%i], %s[%c1, %c4], %j, %tag[%c0] : {M}, {SHARED}, memref<1xi32>"


@pytest.mark.parametrize(
    ("op", "valid", "invalid"),
    [
        (DMA, [(0, 20), (280, 20), (999, 0)], [(0, 21), (281, 20), (-1, 1), (0, -1)]),
        ("memref.dma_wait %tag[%i], %j : memref<1xi32>", [(0, 5)], [(1, 5), (-1, 5)]),
        (
            f"%t = nvgpu.device_async_copy %m[%i], %s[%c1, %c4], 4, %j : {M} to {SHARED}",
            [(296, 4), (299, 1), (999, 0)],
            [(297, 4), (0, 5), (-1, 1)],
        ),
        (
            f"%t = nvgpu.device_async_copy %m[%c0], %s[%i, %j], 4 : {M} to {SHARED}",
            [(3, 4)],
            [(3, 5), (4, 0)],
        ),
        (
            f"%t = gpu.subgroup_mma_load_matrix %m[%i] {{leadDimension = 18 : index}}"
            f" : {M} -> {MATRIX}",
            [(0, 0), (14, 0)],
            [(15, 0), (-1, 0), (2**63 - 1, 0)],
        ),
    ],
)
def test_copies_and_matrices_stay_inside_their_buffers(op, valid, invalid):
    buffers = f"%s = memref.alloc() : {SHARED}\n%tag = memref.alloc() : memref<1xi32>\n"
    checked = assertions_alone(function(f"%m: {M}, %i: index, %j: index", buffers + op))
    for cases, wanted in (valid, "ran"), (invalid, "asserted"):
        assert [outcome(checked, [zeros(300), *case]) for case in cases] == [wanted] * len(cases)


def lookup(index):
    body = f"""
    %e = tensor.empty() : tensor<6xf32>
    %r = linalg.generic {{indexing_maps = [#id, #id], iterator_types = ["parallel"]}}
        ins(%ids : tensor<6xi64>) outs(%e : tensor<6xf32>) {{
    ^bb0(%id: i64, %out: f32):
      %column = linalg.index 0 : index
      {index}
      %x = tensor.extract %table[%row, %column] : tensor<4x6xf32>
      linalg.yield %x : f32
    }} -> tensor<6xf32>"""
    return function("%table: tensor<4x6xf32>, %ids: tensor<6xi64>", body)


def test_a_token_past_the_table_costs_one_comparison_and_names_its_place():
    module = transformed(
        lookup("%row = arith.index_cast %id : i64 to index"), "insert-runtime-checks"
    )
    [assertion] = assertions(module)
    assert assertion.condition.producer.predicate == "ult"
    with pytest.raises(ExecutionError, match="dimension 0 of tensor<4x6xf32>; keep") as caught:
        Interpreter(module).call("main", [zeros(4, 6), np.array([0, 1, 2, 3, 4, 0])])
    assert "tensor.extract %table" in str(caught.value)


def test_the_programs_own_assertions_count():
    index = """
      %row = arith.index_cast %id : i64 to index
      %low = arith.cmpi sge, %row, %c0 : index
      cf.assert %low, "low"
      %high = arith.cmpi slt, %row, %c4 : index
      cf.assert %high, "high"
    """
    assert len(assertions(transformed(lookup(index), "insert-runtime-checks"))) == 2


@pytest.mark.parametrize(
    "body",
    [
        f"scf.for %i = %c0 to %n step %c1 {{ memref.store %pad, %m[%i] : {M} }}",
        f"""scf.for %i = %c1 to %n step %c1 {{
          %j = arith.subi %n, %i : index
          memref.store %pad, %m[%j] : {M} }}""",
        f"""scf.for %i = %c0 to %n step %c4 {{
          %size = affine.min affine_map<(d0)[s0] -> (4, s0 - d0)>(%i)[%n]
          %tile = memref.subview %m[%i] [%size] [1] : {M} to memref<?xf32, strided<[1], offset: ?>>
          %mask = vector.create_mask %size : vector<4xi1>
          %v = vector.transfer_read %m[%i], %pad, %mask {{in_bounds = [true]}} : {M}, vector<4xf32>
        }}""",
        f"""%rest = arith.remui %n, %c4 : index
        %whole = arith.subi %n, %rest : index
        scf.for %i = %c0 to %whole step %c4 {{
          %v = vector.transfer_read %m[%i], %pad {{in_bounds = [true]}} : {M}, vector<4xf32> }}""",
        f"""gpu.launch blocks(%b, %by, %bz) in (%gx = %n, %gy = %c1, %gz = %c1)
            threads(%t, %ty, %tz) in (%sx = %c4, %sy = %c1, %sz = %c1) {{
          %first = arith.muli %b, %sx : index
          %i = arith.addi %first, %t : index
          %inside = arith.cmpi ult, %i, %n : index
          scf.if %inside {{ memref.store %pad, %m[%i] : {M} }}
          memref.store %pad, %m[%b] : {M}
          gpu.terminator }}""",
    ],
)
def test_what_is_safe_needs_no_assertion(body):
    text = function(f"%m: {M}", f"%n = memref.dim %m, %c0 : {M}\n{body}")
    assert not assertions(transformed(text, "insert-runtime-checks"))
    assert outcomes(text, [[zeros(n)] for n in (1, 4, 7)]) == {"ran"}


def random_accesses(rng):
    """Loops, branches and arithmetic on `i8`, which wraps readily, that end in stores."""
    names = ["%a", "%b", "%size"]
    lines = [f"%n = memref.dim %m, %c0 : {M}", "%size = arith.index_cast %n : index to i8"]
    for number in 0, 1, 2, 3, 4, 100, -1:
        names.append(f"%k{number + 1}")
        lines.append(f"{names[-1]} = arith.constant {number} : i8")
    closers = []
    for step in range(rng.randint(2, 7)):
        x, y, z = (rng.choice(names[-2:] if rng.random() < 0.5 else names) for _ in range(3))
        predicate = rng.choice(["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"])
        lines.append(f"%p{step} = arith.cmpi {predicate}, {x}, {y} : i8")
        match rng.randrange(7):
            case 0:
                lines.append(f"scf.for %v{step} = {x} to {y} step %k{rng.randint(2, 4)} : i8 {{")
                closers.append("}")
            case 1:
                lines.append(f"scf.if %p{step} {{" + rng.choice(["", "} else {"]))
                closers.append("}")
                continue
            case 2:
                lines.append(f"%v{step} = arith.select %p{step}, {x}, {z} : i8")
            case _:
                ops = "addi subi muli minsi maxsi minui andi remui remsi divsi divui floordivsi"
                lines.append(f"%v{step} = arith.{rng.choice(ops.split())} {x}, {y} : i8")
        names.append(f"%v{step}")
    cast = rng.choice(["index_cast", "index_castui"])
    lines.append(f"%i = arith.{cast} {names[-1]} : i8 to index")
    lines.append("memref.store %pad, %m[%i] : memref<?xf32>")
    return function(f"%m: {M}, %a: i8, %b: i8", "\n".join(lines + closers))


def test_random_index_arithmetic_is_never_wrongly_trusted():
    rng = random.Random(0)
    seen = set()
    for _ in range(120):
        numbers = [np.int8(n) for n in (-128, -1, 0, 1, 3, 127)]
        cases = [[zeros(rng.choice([0, 4, 5])), *rng.choices(numbers, k=2)] for _ in range(6)]
        seen |= outcomes(random_accesses(rng), cases)
    assert seen == {"ran", "trapped"}
