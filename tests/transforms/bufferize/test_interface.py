"""The shape of the output, upstream's options, the errors, and the hooks for outside code."""

from dataclasses import replace

import numpy as np
import pytest
from bufferized import ALIASES
from filechecked import filecheck, same_results, transformed

import terrace
from terrace import api
from terrace.dialects import arith, memref
from terrace.ir.attributes import UNIT
from terrace.ir.pipeline import Context, Step
from terrace.ir.syntax import parse_text
from terrace.ir.verifier import verify
from terrace.transforms import bufferize as b
from terrace.transforms.bufferize import WHOLE_PROGRAM, Options

BOUNDARIES = Options(bufferize_function_boundaries=True)
CONFLICT = """
func.func @main(%t: !t, %f: f32, %i: index, %j: index) -> (!t, f32) {
  %u = tensor.insert %f into %t[%i] : !t
  %v = tensor.extract %t[%j] : !t
  %w = tensor.insert %v into %u[%j] : !t
  return %w, %v : !t, f32
}"""


def parsed(text):
    return parse_text(ALIASES + text, allow_unregistered=True)


def check(text, options=BOUNDARIES, pass_=b.one_shot_bufferize, checks=None):
    module = parsed(text)
    pass_(module, options, Context(entry="main"))
    verify(module)
    filecheck(str(module), checks or text)
    return module


def test_private_functions_follow_their_callers():
    check(
        """
    // CHECK: func.func private @whole(%{{.*}}: memref<4xf32>, %{{.*}}: f32) {
    // CHECK: func.func private @either(%{{.*}}: memref<4xf32, strided<[1], offset: ?>>) -> f32
    // CHECK: func.func @main(%{{.*}}: memref<8xf32>, %{{.*}}: f32) -> (memref<4xf32>, f32, f32)
    // CHECK-NOT: memref.copy
    func.func private @whole(%t: !h, %f: f32) -> !h {
      %r = linalg.fill ins(%f : f32) outs(%t : !h) -> !h
      return %r : !h
    }
    func.func private @either(%t: !h) -> f32 {
      %c0 = arith.constant 0 : index
      %v = tensor.extract %t[%c0] : !h
      return %v : f32
    }
    func.func @main(%t: !t, %f: f32) -> (!h, f32, f32) {
      %e = tensor.empty() : !h
      %r = func.call @whole(%e, %f) : (!h, f32) -> !h
      %s = tensor.extract_slice %t[4] [4] [1] : !t to !h
      %v = func.call @either(%r) : (!h) -> f32
      %w = func.call @either(%s) : (!h) -> f32
      return %r, %v, %w : !h, f32, f32
    }""",
        WHOLE_PROGRAM,
    )


def test_scratch_is_allocated_at_its_static_size_where_it_is_written():
    check(
        """
    // CHECK-NOT: memref.alloc
    // CHECK: scf.for %{{.*}} step %{{[a-z0-9]*}} {
    // CHECK-NEXT: memref.alloc() {{.*}} : memref<8xf32>
    // CHECK-NOT: memref.alloc
    func.func @main(%t: !t, %n: index, %f: f32) -> !t {
      %e = tensor.empty() : !t
      %s = tensor.extract_slice %e[0] [%n] [1] : !t to !d
      %r = scf.for %i = %n to %n step %n iter_args(%c = %t) -> !t {
        %z = linalg.fill ins(%f : f32) outs(%s : !d) -> !d
        %v = tensor.extract %z[%i] : !d
        %u = tensor.insert %v into %c[%i] : !t
        scf.yield %u : !t
      }
      return %r : !t
    }""",
        WHOLE_PROGRAM,
    )


def test_constants_are_uniqued_and_share_their_data():
    text = """
    // CHECK-DAG: memref.global "private" constant @__constant_4xi32 : {{.*}}[1, 2, 3, 4]
    // CHECK-DAG: memref.global "private" constant @__constant_4xi32_0 : {{.*}}[4, 3, 2, 1]
    // CHECK: func.func @main
    // CHECK-COUNT-2: memref.get_global @__constant_4xi32 :
    func.func @main() -> (tensor<4xi32>, tensor<4xi32>, tensor<4xi32>) {
      %x = arith.constant dense<[1, 2, 3, 4]> : tensor<4xi32>
      %y = arith.constant dense<[1, 2, 3, 4]> : tensor<4xi32>
      %z = arith.constant dense<[4, 3, 2, 1]> : tensor<4xi32>
      return %x, %y, %z : tensor<4xi32>, tensor<4xi32>, tensor<4xi32>
    }"""
    module = parsed(text)
    first = module.find(arith.Constant)[0].value
    b.one_shot_bufferize(module, BOUNDARIES)
    filecheck(str(module), text)
    values = [op.initial_value for op in module.find(memref.Global)]
    assert len(values) == 2
    assert any(np.shares_memory(value.data, first.data) for value in values)


@pytest.mark.parametrize(("attribute", "copies"), [("", 1), ('{bufferization.access = "read"}', 0)])
def test_an_external_function_may_write_unless_it_says_otherwise(attribute, copies):
    module = check(f"""
    // CHECK: func.func private @outside(memref<8xf32, strided<[?], offset: ?>>)
    // CHECK: %[[CAST:.*]] = memref.cast
    // CHECK: call @outside(%[[CAST]])
    func.func private @outside(!t {attribute})
    func.func @main() {{
      %k = arith.constant dense<[1., 2., 3., 4., 5., 6., 7., 8.]> : !t
      func.call @outside(%k) : (!t) -> ()
      return
    }}""")
    assert len(module.find(memref.Copy)) == copies


@pytest.mark.parametrize(
    ("layout", "argument", "result"),
    [
        ("infer-layout-map", ", strided<[?], offset: ?>", ""),
        ("identity-layout-map", "", ""),
        ("fully-dynamic-layout-map", ", strided<[?], offset: ?>", ", strided<[?], offset: ?>"),
    ],
)
def test_function_boundary_type_conversion(layout, argument, result):
    checks = (
        f"// CHECK: @main(%arg0: memref<8xf32{argument}>, {{{{.*}}}} -> (memref<8xf32{result}>,"
    )
    check(CONFLICT, replace(BOUNDARIES, function_boundary_type_conversion=layout), checks=checks)


def test_without_boundaries_arguments_are_read_only_tensors():
    checks = """// CHECK: @main(%arg0: tensor<8xf32>
    // CHECK: bufferization.to_buffer %arg0 read_only
    // CHECK: memref.copy
    // CHECK: bufferization.to_tensor"""
    check(CONFLICT, Options(), checks=checks)


@pytest.mark.parametrize(
    "change", [{"copy_before_write": True}, {"no_analysis_func_filter": ("main",)}]
)
def test_copy_before_write(change):
    check(CONFLICT, replace(BOUNDARIES, **change), checks="// CHECK-COUNT-2: memref.copy")


def test_analysis_only_annotates():
    options = replace(
        BOUNDARIES, test_analysis_only=True, print_conflicts=True, dump_alias_sets=True
    )
    checks = """// CHECK: bufferization.access = "read"
    // CHECK-SAME: "C_0[DEF: bbArg 0]"
    // CHECK: tensor.insert {{.*}}"C_0[CONFL-WRITE: 1]"
    // CHECK-SAME: __inplace_operands_attr__ = ["none", "false", "none"]
    // CHECK-SAME: __opresult_alias_set_attr__ = {{..}}"%inserted", "%inserted_0"
    // CHECK: tensor.extract {{.*}}"C_0[READ: 0]"
    // CHECK: tensor.insert {{.*}}__inplace_operands_attr__ = ["none", "true", "none"]"""
    check(CONFLICT, options, checks=checks)


def test_the_plan_is_printable_and_changes_no_ir():
    module = parsed(CONFLICT)
    before, plan = str(module), str(b.analyze(module, BOUNDARIES))
    assert str(module) == before
    assert "equivalent: %u, %w" in plan
    assert "%t in a new buffer (copy), as its old elements are read later" in plan
    assert "%u in place" in plan


UNKNOWN = """func.func @main(%t: !t, %f: f32, %i: index) -> !t {
  %u = "other.scale"(%t) : (!t) -> !t
  %r = tensor.insert %f into %u[%i] : !t
  return %r : !t
}"""


def test_an_unknown_op_stays_on_tensors_and_its_result_is_never_written():
    checks = """// CHECK: bufferization.to_tensor
    // CHECK: "other.scale"
    // CHECK: bufferization.to_buffer
    // CHECK: memref.copy"""
    check(UNKNOWN, replace(BOUNDARIES, allow_unknown_ops=True), checks=checks)


@pytest.mark.parametrize("dialects", [("scf",), ("tensor",), ("func",)])
def test_a_filter_keeps_inserts_with_their_loop_and_converts_branches(dialects):
    text = f"""{ALIASES} func.func @main(%t: !t, %h: !h) -> !t {{
      %r = scf.forall (%i) in (1) shared_outs(%s = %t) -> !t {{
        scf.forall.in_parallel {{ tensor.parallel_insert_slice %h into %s[2][4][1] : !h into !t }}
      }}
      cf.br ^end(%r : !t)
    ^end(%result: !t):
      return %result : !t
    }}"""
    module = transformed(text, Step(b.one_shot_bufferize, Options(dialect_filter=dialects)))
    assert ("parallel_insert_slice" in str(module)) == ("scf" not in dialects)
    same_results(text, module, np.zeros(8, "f4"), np.ones(4, "f4"))


@pytest.mark.parametrize("whole_program", [False, True])
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_caller_does_not_count_on_getting_its_own_buffer_back(reshapes, whole_program):
    """The pass for frees makes a public function return a copy of it."""
    result = "tensor<2x2xf32>" if reshapes else "!h"
    there = "expand_shape %h [[0, 1]] output_shape [2, 2] : !h into" if reshapes else None
    back = "collapse_shape %r [[0, 1]] : tensor<2x2xf32> into" if reshapes else None
    text = f"""{ALIASES} func.func @view(%h: !h) -> {result} {{
      %r = tensor.{there or "cast %h : !h to"} {result}
      return %r : {result}
    }}
    func.func @main(%h: !h, %f: f32, %i: index) -> f32 {{
      %own = bufferization.alloc_tensor() copy(%h) : !h
      %r = call @view(%own) : (!h) -> {result}
      %flat = tensor.{back or "cast %r : !h to"} !h
      %written = tensor.insert %f into %flat[%i] : !h
      %all = tensor.insert_slice %written into %own[0] [4] [1] : !h into !h
      %c1 = arith.constant 1 : index
      %x = tensor.extract %all[%c1] : !h
      return %x : f32
    }}"""
    options = replace(BOUNDARIES, function_boundary_type_conversion="identity-layout-map")
    options = replace(options, whole_program=whole_program)
    module = transformed(text, Step(b.one_shot_bufferize, options), "buffer-deallocation-pipeline")
    assert same_results(text, module, np.zeros(4, "f4"), np.float32(7), 1) == [7]


def padded(low, high, size, result):
    return f"""func.func @main(%x: tensor<{size}xf32>, %f: f32) -> tensor<{result}xf32> {{
      %r = tensor.pad %x low[{low}] high[{high}] {{
      ^bb0(%i: index):
        tensor.yield %f : f32
      }} : tensor<{size}xf32> to tensor<{result}xf32>
      return %r : tensor<{result}xf32>
    }}"""


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "expected"), [(-2, 1, [2, 3, 9]), (1, -2, [9, 0, 1]), (-1, -1, [1, 2])]
)
def test_a_pad_crops_by_a_negative_amount(low, high, expected, is_dynamic):
    text = padded(low, high, *("??" if is_dynamic else (4, len(expected))))
    module = transformed(text, Step(b.one_shot_bufferize, BOUNDARIES))
    [result] = same_results(text, module, np.arange(4, dtype="f4"), np.float32(9))
    assert result.tolist() == expected


def test_a_pad_cannot_crop_more_than_there_is():
    with pytest.raises(terrace.Error, match="crops more elements than its source has"):
        transformed(padded(-5, 3, 4, 2), Step(b.one_shot_bufferize, BOUNDARIES))


def test_outside_code_registers_a_model():
    @b.MODELS.register("other.scale")
    class ScaleModel(b.Model):
        def accesses(self, op):
            yield b.Access(op.slots[0], b.READ | b.WRITE, same_buffer=op.values[0])

        def rewrite(self, op, builder):
            builder.bind(op.values[0], builder.buffer(op.slots[0]))
            builder.convert(op)

    try:
        checks = (
            '// CHECK-NOT: alloc\n// CHECK: "other.scale"(%arg0) {{.*}} -> ()\n// CHECK-NOT: alloc'
        )
        check(UNKNOWN, checks=checks)
    finally:
        b.MODELS.unregister("other.scale")


def test_a_client_chooses_how_memory_is_used():
    class OnTheStack(b.Memory):
        def allocate(self, b, type, sizes):
            return b.add(memref.Alloca(sizes, type)).result

        def copy(self, b, source, target):
            b.add(memref.Copy(source, target)).attributes["mine"] = UNIT

        def constant(self, b, value, type, symbols):
            symbols.insert(memref.Global("weights", type))
            return b.add(memref.GetGlobal("weights", type)).result

    module = parsed("""func.func @main(%f: f32, %i: index) -> f32 {
      %k = arith.constant dense<[1., 2., 3., 4.]> : !h
      %u = tensor.insert %f into %k[%i] : !h
      %c0 = arith.constant 0 : index
      %v = tensor.extract %u[%c0] : !h
      return %v : f32
    }""")
    b.bufferize(module, BOUNDARIES, Context(), OnTheStack())
    checks = (
        "// CHECK: get_global @weights\n// CHECK: memref.alloca\n// CHECK: memref.copy {{.*}}mine"
    )
    filecheck(str(module), checks)


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        (UNKNOWN, {}, "'other.scale' op was not bufferized"),
        (
            """func.func @main(%s: !t, %t: !t, %n: index) {
              scf.for %i = %n to %n step %n iter_args(%k = %n, %u = %s) -> (index, !t) {
                scf.yield %k, %t : index, !t
              }
              return
            }""",
            {},
            "Yield operand #1 is not equivalent to the corresponding iter bbArg",
        ),
        (
            """func.func @main(%s: !t, %t: !t, %p: i1) {
              scf.while (%u = %s) : (!t) -> !t { scf.condition(%p) %t : !t }
              do { ^bb0(%v: !t): scf.yield %v : !t }
              return
            }""",
            {},
            "Condition arg #0 is not equivalent",
        ),
        (
            """func.func private @outside(tensor<*xf32>)
            func.func @main(%t: tensor<*xf32>) -> tensor<*xf32> {
              func.call @outside(%t) : (tensor<*xf32>) -> ()
              return %t : tensor<*xf32>
            }""",
            {},
            "has no rank and so cannot be copied",
        ),
        (
            """func.func @main(%s: !t, %t: !t) -> (!t, !t) {
              %r = bufferization.materialize_in_destination %s in %t : (!t, !t) -> !t
              return %r, %t : !t, !t
            }""",
            {},
            "cannot avoid RaW conflict on %t",
        ),
        (
            """func.func @main(%t: !t, %p: i1) -> !t {
              %far = bufferization.alloc_tensor() {memory_space = 1} : !t
              %r = arith.select %p, %t, %far : !t
              return %r : !t
            }""",
            {},
            "different memory spaces",
        ),
        (
            "func.func @main() -> !t { %e = tensor.empty() : !t\nreturn %e : !t }",
            {"must_infer_memory_space": True},
            "could not infer memory space",
        ),
        ('func.func private @f(!t {bufferization.access = "maybe"})', {}, "maybe"),
    ],
)
def test_errors_have_a_place_and_a_fix(text, change, message):
    with pytest.raises(terrace.Error, match=message) as caught:
        b.one_shot_bufferize(parsed(text), replace(BOUNDARIES, **change))
    assert caught.value.location.line and caught.value.fix


@pytest.mark.parametrize(
    ("guard", "checks"),
    [
        ("", "// CHECK: %[[S:.*]] = tensor.extract_slice %arg0\n// CHECK: outs(%[[S]]"),
        ('cf.assert %p, "in bounds"', "// CHECK: tensor.empty\n// CHECK-NOT: extract_slice"),
    ],
)
def test_empties_are_eliminated_but_never_across_an_assertion(guard, checks):
    text = f"""func.func @main(%t: !t, %f: f32, %i: index, %p: i1) -> !t {{
      %e = tensor.empty() : !h
      %z = linalg.fill ins(%f : f32) outs(%e : !h) -> !h
      {guard}
      %at = arith.addi %i, %i : index
      %r = tensor.insert_slice %z into %t[%at] [4] [1] : !h into !t
      return %r : !t
    }}"""
    check(text, None, b.eliminate_empty_tensors, checks)


def test_equivalent_results_are_dropped_from_private_functions():
    text = """
    // CHECK: func.func private @inner({{.*}}) -> f32
    // CHECK: func.func @main(%[[M:.*]]: memref<4xf32>, {{.*}}) -> (memref<?xf32>, f32)
    // CHECK: %[[V:.*]] = call @inner
    // CHECK: %[[CAST:.*]] = memref.cast %[[M]]
    // CHECK: return %[[CAST]], %[[V]]
    func.func private @inner(%m: memref<4xf32>, %f: f32) -> (memref<?xf32>, f32) {
      %cast = memref.cast %m : memref<4xf32> to memref<?xf32>
      return %cast, %f : memref<?xf32>, f32
    }
    func.func @main(%m: memref<4xf32>, %f: f32) -> (memref<?xf32>, f32) {
      %r:2 = func.call @inner(%m, %f) : (memref<4xf32>, f32) -> (memref<?xf32>, f32)
      return %r#0, %r#1 : memref<?xf32>, f32
    }"""
    check(text, None, b.drop_equivalent_buffer_results)


@pytest.mark.parametrize(("donate", "copied"), [((), [16, 512]), ((0,), [16])])
def test_a_donated_cache_copies_only_the_new_token(donate, copied):
    compilation = api.prepare(
        terrace.parse("""func.func @main(%cache: tensor<32x4xf32>, %token: tensor<1x4xf32>)
            -> tensor<32x4xf32> {
          %r = tensor.insert_slice %token into %cache[17, 0] [1, 4] [1, 1]
            : tensor<1x4xf32> into tensor<32x4xf32>
          return %r : tensor<32x4xf32>
        }"""),
        api.Options(donate=donate),
    )
    b.one_shot_bufferize(compilation.module, WHOLE_PROGRAM, compilation.context)
    assert sorted(remark.data["bytes"] for remark in compilation.context.remarks) == copied


def test_a_stride_of_zero_stays_zero_under_a_dynamic_step():
    check(
        """
    // CHECK: memref.subview {{.*}} to memref<2x0xf32, strided<[0, 1]>>
    func.func @main(%x: tensor<4x0xf32>, %step: index) -> tensor<2x0xf32> {
      %r = tensor.extract_slice %x[0, 0] [2, 0] [%step, 1] : tensor<4x0xf32> to tensor<2x0xf32>
      return %r : tensor<2x0xf32>
    }""",
        WHOLE_PROGRAM,
    )
