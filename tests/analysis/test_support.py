"""Programs that upstream verifies but gives no meaning are refused alike on every target."""

import pytest
from upstream_opt import mlir_opt, needs_mlir_opt

import terrace

STRIDED = "memref<4xi32, strided<[2]>>"
SPARSE = "sparse<[[0]], [1.0]>"
SIZES = "blocks in (%n, %n, %n) threads in (%n, %n, %n)"
CASES = {
    "%0 = arith.constant dense<1.0> : memref<4xf32>": "gives a memref",
    f"%0 = arith.constant {SPARSE} : tensor<4xf32> %1 = tensor.extract %0[%n] : tensor<4xf32>": (
        "kind of constant"
    ),
    "%0 = memref.get_global @sparse : memref<4xf32>": "kind of constant",
    "%0 = arith.bitcast %m : memref<8xi32> to memref<8xf32>": "converts a memref",
    "%0 = affine.vector_load %m[0] : memref<8xi32>, vector<2x2xi32>": "higher rank",
    f"%0 = affine.vector_load %strided[0] : {STRIDED}, vector<2xi32>": "last stride",
    "%0 = vector.multi_reduction <xor>, %v, %x [0] : vector<2xf32> to f32": "cannot combine",
    "%0 = vector.transfer_read %rows[%n], %v : memref<2xvector<2xf32>>, vector<4xf32>": (
        "has other elements"
    ),
    "%0 = vector.contract {indexing_maps = [#k, #k, affine_map<(k) -> ()>], iterator_types ="
    ' ["reduction"]} %v, %v, %i : vector<2xf32>, vector<2xf32> into i32': "floats to integers",
    "%on = vector.constant_mask [2, 2] : vector<2x2xi1> %0 = arith.extui %on : vector<2x2xi1> to"
    " vector<2x2xi32> vector.maskedstore %m[%n], %on, %0"
    " : memref<8xi32>, vector<2x2xi1>, vector<2x2xi32>": "several rows",
    f"gpu.launch_func @plain::@f {SIZES}": "launches a func.func",
    f"gpu.launch_func @nested::@f {SIZES}": "cannot start another",
}


def program(line):
    return f"""#k = affine_map<(k) -> (k)>
    module attributes {{gpu.container_module}} {{
      memref.global "private" constant @sparse : memref<4xf32> = {SPARSE}
      gpu.module @plain {{ func.func @f() attributes {{gpu.kernel}} {{ return }} }}
      gpu.module @nested {{
        gpu.func @f() kernel {{
          %n = arith.constant 1 : index
          gpu.launch_func @plain::@f {SIZES}
          gpu.return
        }}
      }}
      func.func @main(%n: index, %i: i32, %x: f32, %v: vector<2xf32>, %m: memref<8xi32>,
                      %strided: {STRIDED}) {{
        %rows = memref.alloca() : memref<2xvector<2xf32>>
        {line}
        return
      }}
    }}"""


def test_what_the_entry_does_not_use_is_not_refused():
    assert terrace.compile(terrace.parse(program("")), target="reference", entry="main")


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("line", CASES, ids=CASES.values())
def test_the_refusal_has_a_place_a_cause_and_a_fix(line, target):
    with pytest.raises(terrace.UnsupportedError, match=CASES[line]) as caught:
        terrace.compile(terrace.parse(program(line)), target=target, entry="main")
    assert caught.value.location.line and caught.value.fix


@needs_mlir_opt
def test_upstream_verifies_them():
    outputs = mlir_opt(map(program, CASES))
    assert [line for line, output in zip(CASES, outputs, strict=True) if not output] == []
