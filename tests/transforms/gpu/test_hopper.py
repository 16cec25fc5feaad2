"""Contractions for sm_90: their results in the simulator, and the kernels that they get."""

import numpy as np
import pytest
from on_gpu import agree, launched, lowered, ptx_of, whole
from on_hopper import Product

import terrace
from terrace import api, interpreter
from terrace.ir.pipeline import Observer, Pipeline
from terrace.road import CUDA
from terrace.target import GPUS, KERNELS, Tuning
from terrace.transforms.gpu.choices import tunings

SMALL = 64, 64, 64
SIGNS = "mma.sync", "cp.async.bulk.tensor.2d.shared", "setmaxnreg", "%nctaid", "multicast"


def run(product, *choices, **named):
    compilation = product.lowered(*choices, **named)
    kernels = ptx_of(compilation)
    product.check(compilation.link())
    return kernels


def said(compilation):
    return "\n".join(remark.message for remark in compilation.context.remarks)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kind_of_kernel_adds_one_thing(kernel):
    # Five tiles are more than the simulator's four blocks, and leave half of a pair empty.
    tile, rows = (128, 64, 64), 520 if kernel in KERNELS[-2:] else 24
    (ptx,) = run(Product({"m": rows, "n": 8, "k": 136}), tile, 2, kernel)
    found = [name for name, sign in zip(KERNELS, SIGNS, strict=True) if sign in ptx]
    assert found == list(KERNELS[1 : KERNELS.index(kernel) + 1] or KERNELS[:1])
    assert ("cp.async.bulk.tensor.2d.global" in ptx) == (kernel != "cp-async")


@pytest.mark.parametrize(
    ("spec", "element", "tile"),
    [
        ("km,kn->mn", "bf16", (128, 128, 64)),
        ("mk,nk->mn", "f16", (64, 64, 128)),
        ("mbk,kbn->bmn", "f16", SMALL),
    ],
)
def test_operands_may_lie_either_way_round(spec, element, tile):
    sizes = {"b": 2, "m": tile[0] - 8, "n": tile[1] - 8, "k": tile[2] + 8}
    (ptx,) = run(Product(sizes, spec, element), tile, kernel="clustered" if "b" in spec else None)
    assert f".f32.{element}.{element}" in ptx


@pytest.mark.parametrize("k", [8, 264])
def test_the_sum_may_be_shorter_than_a_tile_or_longer_than_the_ring(k):
    (ptx,) = run(Product({"m": 8, "n": 328, "k": k}), SMALL, 3)
    assert ("wgmma.wait_group.sync.aligned 1" in ptx) == (k > 64)


def test_dynamic_sizes_take_tma_where_the_rows_allow():
    product = Product(dict.fromkeys("mnk", "?"))
    compilation = product.lowered(SMALL, 3, "persistent")
    assert "may not be a multiple of 16 bytes apart" in said(compilation)
    assert sum("wgmma" in ptx for ptx in ptx_of(compilation)) == 1
    program = compilation.link()
    for m, n, k in (130, 72, 8), (3, 8, 264), (5, 8, 0), (0, 8, 8), (5, 8, 7):
        product.check(program, m=m, n=n, k=k)


@pytest.mark.slow
def test_the_last_band_of_tiles_may_be_shorter():
    run(Product({"m": 2048 + 8, "n": 8, "k": 8}), (256, 64, 64))


def test_rows_that_tma_cannot_take_go_by_cp_async():
    sizes, reason = {"m": 24, "n": 18, "k": 16}, "right operand has rows 36 bytes apart"
    compilation = Product(sizes).lowered(kernel="clustered")
    assert reason in said(compilation)
    assert "mma.sync" in ptx_of(compilation)[0]
    Product(sizes).check(compilation.link())


def test_results_that_tma_cannot_take_are_stored_from_registers():
    (ptx,) = run(Product({"m": 24, "n": 19, "k": 16}, "mk,nk->mn"))
    assert "wgmma" in ptx and "st.global.b16" in ptx


EPILOGUE = """
#all = affine_map<(m, n) -> (m, n)>
!sums = tensor<72x88xf32>
func.func @main(%a: tensor<72x16xf16>, %b: tensor<16x88xf16>, %c: !sums, %bias: tensor<88xf16>,
    %scale: tensor<72xf32>, %shift: tensor<f32>) -> (tensor<72x88xbf16>, !sums) {
  %p = linalg.matmul ins(%a, %b : tensor<72x16xf16>, tensor<16x88xf16>) outs(%c : !sums) -> !sums
  %e = tensor.empty() : tensor<72x88xbf16>
  %r = linalg.generic {iterator_types = ["parallel", "parallel"], indexing_maps = [#all,
      affine_map<(m, n) -> (n)>, affine_map<(m, n) -> (m)>, affine_map<(m, n) -> ()>, #all]}
      ins(%p, %bias, %scale, %shift : !sums, tensor<88xf16>, tensor<72xf32>, tensor<f32>)
      outs(%e : tensor<72x88xbf16>) {
  ^bb0(%x: f32, %narrow: f16, %by: f32, %other: f32, %old: bf16):
    %wide = arith.extf %narrow : f16 to f32
    %y = math.fma %x, %by, %wide : f32
    %m = linalg.index 0 : index
    %n = linalg.index 1 : index
    %below = arith.cmpi sle, %n, %m : index
    %z = arith.select %below, %y, %other : f32
    %new = arith.truncf %z : f32 to bf16
    linalg.yield %new : bf16
  } -> tensor<72x88xbf16>
  return %r, %p : tensor<72x88xbf16>, !sums
}"""


def epilogue_inputs():
    a, b, bias = (whole(*shape, dtype=np.float16) for shape in [(72, 16), (16, 88), (88,)])
    return [a, b, whole(72, 88), bias, whole(72), np.array(5, np.float32)]


def test_an_epilogue_runs_on_the_sums_in_registers():
    tuning = Tuning((128, 128, 64))
    (ptx,) = agree(EPILOGUE, epilogue_inputs(), tuning=tuning, arch="sm_90", donate=(2,))[-1:]
    assert "wgmma" in ptx and "fma.rn.f32" in ptx and "bulk_group" in ptx


@pytest.mark.parametrize("dropped", ["store-through-tma", "pipeline-loops"])
def test_optional_steps_may_be_dropped(dropped):
    """Without the pipeliner, plain stores fill the tiles. So TMA cannot hide a wrong swizzle."""
    product = Product({"m": 24, "n": 56, "k": 72})
    compilation = api.prepare(terrace.parse(str(product)), api.Options("cuda-sim", arch="sm_90"))
    compilation.context.tuning = Tuning(SMALL)
    road = Pipeline(*(step for step in CUDA.steps if step.name != dropped))
    road.run(compilation.module, compilation.context)
    assert ("mbarrier" in ptx_of(compilation)[-1]) == (dropped != "pipeline-loops")
    product.check(compilation.link())


@pytest.mark.slow
def test_a_specialized_kernel_prints_and_runs_in_the_interpreter():
    product, seen = Product({"m": 8, "n": 8, "k": 136}), []

    class Interpret(Observer):
        def after(self, step, module, seconds):
            if step.name == "specialize-warps":
                machine = interpreter.Interpreter(terrace.parse(str(module)))
                product.check(lambda *operands: machine.call("main", operands)[0])
                seen.append(step.name)

    product.lowered(SMALL, 2, observers=[Interpret()])
    assert seen


def test_a_large_product_gets_everything():
    text = said(Product(dict.fromkeys("mnk", 2048)).lowered())
    for words in (
        "128x256 results",
        "cluster of 2",
        "in 4 stages",
        "40 and 232",
        "leave through TMA",
    ):
        assert words in text


def test_stages_that_do_not_fit_are_explained():
    remarks = Product(dict.fromkeys("mnk", 512)).lowered((128, 256, 64), 7).context.remarks
    (remark,) = (each for each in remarks if each.kind == "pipelining")
    assert remark.data["stages"] == 4 and "7 stages need" in remark.notes[0].message
    assert {"op": "nvgpu.tma.async.load", "stage": 0} in remark.data["schedule"]


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_a_listed_choice_is_taken_as_it_is(arch):
    tuning = tunings(GPUS[arch])[-1]
    compilation = lowered(str(Product(dict.fromkeys("mnk", 1024))), tuning, arch=arch)
    assert "{}x{} results, {} terms".format(*tuning.tile) in said(compilation)
    assert f"pipelined in {tuning.stages} stages" in said(compilation)


def test_choices_that_cannot_be_met_are_refused():
    product = Product(dict.fromkeys("mnk", 64))
    with pytest.raises(terrace.Error, match="cannot be tiled as asked"):
        product.lowered((256, 256, 64), kernel="tma")
    with pytest.raises(terrace.Error, match="no kind of kernel 'fast'"):
        product.lowered(kernel="fast")
    with pytest.raises(terrace.Error, match="sm_80 cannot run kernels of the kind tma"):
        terrace.compile(terrace.parse(str(product)), target="cuda-sim", arch="sm_80", kernel="tma")


TILE = "memref<64x64xf16, #gpu.address_space<workgroup>>"
COPY = """
%{0}_tile = vector.transfer_read %{0}[%c0, %c0], %pad {{terrace.tile}} : !half, vector<64x64xf16>
vector.transfer_write %{0}_tile, %{0}s[%c0, %c0] : vector<64x64xf16>, !tile"""
BY_HAND = """
%pad = arith.constant 0.0 : f16
%zero = arith.constant dense<0.0> : vector<64x64xf32>
{copies}
gpu.barrier
%x = vector.transfer_read %as[%c0, %c0], %pad {{in_bounds = [true, true]}} : !tile, !v
%y = vector.transfer_read %bs[%c0, %c0], %pad {{in_bounds = [true, true]}} : !tile, !v
%p = vector.contract #product %x, %y, %zero : !v, !v into vector<64x64xf32>
{rest}
gpu.barrier
vector.transfer_write %r, %c[%c0, %c0] : vector<64x64xf32>, memref<8x8xf32>"""
ROW_WISE = """
%low = arith.constant dense<-1.0e9> : vector<64xf32>
%most = vector.multi_reduction <maximumf>, %p, %low [1] : vector<64x64xf32> to vector<64xf32>
%column = vector.shape_cast %most : vector<64xf32> to vector<64x1xf32>
%spread = vector.broadcast %column : vector<64x1xf32> to vector<64x64xf32>
%less = arith.subf %p, %spread : vector<64x64xf32>
%left = arith.truncf %less : vector<64x64xf32> to !v
%r = vector.contract #product %left, %y, %p : !v, !v into vector<64x64xf32>"""


def by_hand(rest, between=""):
    maps = ", ".join(f"affine_map<(m, n, k) -> ({each})>" for each in ("m, k", "k, n", "m, n"))
    body = BY_HAND.format(copies=f"{COPY.format('a')}\n{between}{COPY.format('b')}", rest=rest)
    signature = "%a: !half, %b: !half, %c: memref<8x8xf32>"
    return f"""!half = memref<8x8xf16>
    !tile = {TILE}
    !v = vector<64x64xf16>
    #product = {{indexing_maps = [{maps}], terrace.wgmma,
        iterator_types = ["parallel", "parallel", "reduction"]}}
    {launched(signature, body, 128, "workgroup(%as: !tile, %bs: !tile)")}"""


@pytest.mark.parametrize("between", ["", "gpu.barrier"])
def test_rows_are_reduced_and_multiplied_again_in_registers(between):
    """A barrier between the copies leaves the first tile in use after its second barrier."""
    compilation = lowered(by_hand(ROW_WISE, between), arch="sm_90")
    assert ("the threads copy the tiles themselves" in said(compilation)) == bool(between)
    a, b, c = whole(8, 8, dtype=np.float16), whole(8, 8, dtype=np.float16, seed=1), whole(8, 8)
    compilation.link()(a, b, c)
    p = a.astype(np.float32) @ b
    assert np.array_equal(c, p + (p - p.max(1, initial=0, keepdims=True)) @ b)


def test_what_a_warp_group_cannot_share_out_is_refused():
    turned = "%r = vector.transpose %p, [1, 0] : vector<64x64xf32> to vector<64x64xf32>"
    with pytest.raises(terrace.Error, match=r"vector\.transpose.*warp group's vectors"):
        lowered(by_hand(turned), arch="sm_90")
    with pytest.raises(terrace.Error, match="cannot run on sm_80"):
        lowered(by_hand(ROW_WISE))
