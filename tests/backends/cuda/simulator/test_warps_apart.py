"""Hand-written kernels for sm_90. Each fault is reported in whatever order the warps run."""

import re

import numpy as np
import pytest

import terrace
from terrace.backends.cuda.simulator import Function, Memory, SimulationError
from terrace.backends.cuda.tensor_maps import TensorMap

SEEDS = None, 0
SUMS = ", ".join(f"%f{n}" for n in range(4))
RING = f"""
.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 s[];
.visible .entry k(.param .align 64 .b8 in[128], .param .align 64 .b8 out[128])
.reqntid 256 .minnctapersm 2 .reqnctapercluster 2, 1, 1 {{
  // A ring of two 64x16 tiles lies at 0, the result at 4096, and the barriers at 6144.
  .reg .pred %p, %leads; .reg .b32 %t, %rank, %trip, %slot, %parity, %bar, %r<4>, %f<4>;
  .reg .b64 %map, %tile;
  mov.u32 %t, %tid.x; mov.u32 %rank, %cluster_ctarank; mov.b32 %trip, 0;
  setp.eq.s32 %leads, %t, 0;
  @%leads mbarrier.init.shared::cta.b64 [s+6144], 1;
  @%leads mbarrier.init.shared::cta.b64 [s+6152], 1;
  @%leads mbarrier.init.shared::cta.b64 [s+6160], 2;
  @%leads mbarrier.init.shared::cta.b64 [s+6168], 2;
  barrier.cluster.arrive; barrier.cluster.wait; // set up
  setp.lt.s32 %p, %t, 128; @%p bra consumer;

  setmaxnreg.dec.sync.aligned.u32 40;
  setp.ne.s32 %p, %t, 128; @%p bra end;
  mov.b64 %map, in; cvta.param.u64 %map, %map;
  produce:
    and.b32 %slot, %trip, 1; bfe.u32 %parity, %trip, 1, 1; mad.lo.s32 %bar, %slot, 8, s;
    xor.b32 %parity, %parity, 1;
    empty: mbarrier.try_wait.parity.shared::cta.b64 %p, [%bar+6160], %parity; @!%p bra empty;
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar+6144], 2048;
    mad.lo.s32 %r0, %slot, 2048, s; mad.lo.s32 %r0, %rank, 1024, %r0;
    mul.lo.s32 %r1, %trip, 16; mul.lo.s32 %r2, %rank, 32;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
      [%r0], [%map, {{%r1, %r2}}], [%bar+6144], 3;
    add.s32 %trip, %trip, 1; setp.lt.s32 %p, %trip, 5; @%p bra produce;
  bra end;

  consumer:
  setmaxnreg.inc.sync.aligned.u32 216;
  mov.b32 %f0, 0; mov.b32 %f1, 0; mov.b32 %f2, 0; mov.b32 %f3, 0;
  consume:
    and.b32 %slot, %trip, 1; bfe.u32 %parity, %trip, 1, 1; mad.lo.s32 %bar, %slot, 8, s;
    full: mbarrier.try_wait.parity.shared::cta.b64 %p, [%bar+6144], %parity; @!%p bra full;
    mad.wide.u32 %tile, %slot, 128, 0xC000001000000000;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{{SUMS}}}, %tile, %tile, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    setp.lt.s32 %p, %t, 2;
    @%p mapa.shared::cluster.u32 %r0, %bar, %t;
    @%p mbarrier.arrive.shared::cluster.b64 _, [%r0+6160];
    add.s32 %trip, %trip, 1; setp.lt.s32 %p, %trip, 5; @%p bra consume;
  cvt.rn.f16x2.f32 %r0, %f1, %f0; cvt.rn.f16x2.f32 %r1, %f3, %f2;
  shr.u32 %r2, %t, 5; and.b32 %r3, %t, 15; mad.lo.s32 %r2, %r2, 16, %r3; mad.lo.s32 %r2, %r2, 16, s;
  stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r2+4096], {{%r0, %r1}};
  fence.proxy.async.shared::cta;
  bar.sync 1, 128;
  mov.b64 %map, out; cvta.param.u64 %map, %map; mul.lo.s32 %r0, %rank, 8;
  @%leads cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {{%r0, 0}}], [s+4096];
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group.read 0;

  end:
  barrier.cluster.arrive; barrier.cluster.wait; // leave
  ret;
}}"""


def run_ring(text, seed, swizzle=32):
    """Two blocks share the tiles of a ragged matrix, and each multiplies it by its first rows."""
    memory = Memory()
    x = np.random.default_rng(0).integers(-3, 4, (60, 72)).astype(np.float16)
    source, target = memory.allocate(x.nbytes), memory.allocate(61 * 32)
    memory.view(source, x.nbytes)[:] = x.reshape(-1).view(np.uint8)
    maps = [
        TensorMap(source, 2, (69, 60), (144,), (16, 32), swizzle),
        TensorMap(target, 2, (13, 61), (32,), (8, 64)),
    ]
    parameters = [each.packed() for each in maps]
    Function(text, "k", memory).launch((2, 1, 1), (256, 1, 1), parameters, 6176, seed=seed)
    want = np.full((61, 16), np.nan, np.float16)
    want[:, :13] = np.tile(np.pad(x[:, :69] @ x[:8, :69].T, ((0, 1), (0, 0))), 2)[:, :13]
    np.testing.assert_array_equal(memory.view(target, 61 * 32).view(np.float16), want.reshape(-1))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_ring_shared_by_a_cluster(seed):
    run_ring(RING, seed)


WAIT = "wgmma.wait_group.sync.aligned 0;"
FAULTS = {
    "a producer's wrong phase": ("xor.b32 %parity, %parity, 1;", "", "deadlock", "parity 0"),
    "a consumer's wrong phase": (
        "full: ",
        "xor.b32 %parity, %parity, 1; full: ",
        "race|phase|unwritten",
        "",
    ),
    "a phase that never flips": ("full: ", "mov.b32 %parity, 0; full: ", "race|phase", ""),
    "too many bytes": ("6144], 2048", "6144], 2064", "deadlock", "0 of 1 arrivals and 16 bytes"),
    "too few bytes": ("6144], 2048", "6144], 2032", "bytes", "16 more bytes"),
    "the bytes of one copy": ("6144], 2048", "6144], 1024", "bytes|phase|race", ""),
    "too few arrivals": ("[s+6160], 2", "[s+6160], 1", "phase|race", ""),
    "too many arrivals": ("[s+6160], 2", "[s+6160], 3", "deadlock", "lacks 1 of 3 arrivals"),
    "no proxy fence": ("fence.proxy.async.shared::cta;", "", "fence", "fence.proxy.async"),
    "no wgmma fence": ("wgmma.fence.sync.aligned;", "", "fence", "wgmma.fence"),
    "a late write": ("wgmma.mma_async", "mov.b32 %f0, %f0; wgmma.mma_async", "fence", "touched"),
    "an early release": (WAIT, WAIT.replace("0", "1"), "race|phase", "wgmma|miss it"),
    "an early read": (WAIT, f"mov.b32 %r0, %f2; {WAIT}", "in flight", "touches a register"),
    "no barrier before a store": ("bar.sync 1, 128;", "", "race|unwritten", ""),
    "a barrier that is too large": ("sync 1, 128", "sync 1, 160", "deadlock", "do not come"),
    "no wait for a store": ("cp.async.bulk.wait_group.read 0;", "", "in flight", "bulk store"),
    "another thread's wait": (
        "  cp.async.bulk.wait",
        "@!%leads cp.async.bulk.wait",
        "in flight",
        "",
    ),
    "an early exit": (
        "barrier.cluster.arrive; barrier.cluster.wait; // l",
        "//",
        "in flight",
        "ends",
    ),
    "an early start": (
        "barrier.cluster.arrive; barrier.cluster.wait; // s",
        "bar.sync 0; //",
        "race|unwritten",
        "",
    ),
    "a wrong swizzle": ("0xC000001", "0x8000001", "swizzle|unwritten|race", ""),
    "too many registers": ("u32 216", "u32 224", "deadlock", "start with 128"),
    "a block outside": ("%p, %t, 2;", "%p, %t, 3;", "bounds", "outside its cluster"),
    "a misaligned box": ("%trip, 16;", "%trip, 12;", "alignment", "16 bytes"),
    "a tile past the end": ("%slot, 2048, s", "%slot, 8192, s", "bounds", "of shared memory"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_report(fault):
    right, wrong, kinds, words = FAULTS[fault]
    assert RING.count(right) == 1
    for seed in SEEDS:
        with pytest.raises(SimulationError, match=words or None) as caught:
            run_ring(RING.replace(right, wrong), seed)
        assert re.fullmatch(kinds, caught.value.kind)


def test_a_map_and_a_descriptor_must_agree_on_the_swizzle():
    with pytest.raises(
        SimulationError, match="swizzle of 32 bytes what was copied with no swizzle"
    ):
        run_ring(RING, None, swizzle=0)


@pytest.mark.parametrize(
    ("right", "wrong", "error"),
    [
        (".minnctapersm 2", "", terrace.ParseError),
        ("u32 216", "u32 212", terrace.ParseError),
        ("m64n8k16", "m64n8k32", terrace.UnsupportedError),
        ("tensor.2d.global", "tensor.2d.im2col_no_offs.global", terrace.UnsupportedError),
        ("2, 1, 1 {", "4, 1, 1 {", terrace.InputError),
    ],
)
def test_what_cannot_run_is_an_error(right, wrong, error):
    with pytest.raises(error):
        run_ring(RING.replace(right, wrong), None)


HANDOVER = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 s[];
.visible .entry k(.param .u64 data) {
  .reg .pred %p, %first; .reg .b32 %t, %s, %v; .reg .b64 %g, %state;
  mov.u32 %t, %tid.x; setp.lt.s32 %first, %t, 32; and.b32 %t, %t, 31;
  ld.param.u64 %g, [data]; mad.wide.u32 %g, %t, 16, %g; mad.lo.s32 %s, %t, 16, s;
  @%first mbarrier.init.shared.b64 [s+512], 32;
  bar.sync 0;
  @!%first bra take;
  GIVE
  ret;
  take: TAKE
  ld.shared.b32 %v, [%s]; st.global.b32 [%g+4], %v;
  ret;
}"""
STORE, SIGNAL = "ld.global.b32 %v, [%g]; st.shared.b32 [%s], %v;", "mbarrier.arrive.shared.b64"
AWAIT = "mbarrier.test_wait.parity.shared.b64 %p, [s+512], 0; @!%p bra take;"


def hand_over(give, take, seed):
    memory = Memory()
    words = memory.view(address := memory.allocate(512), 512).view(np.uint32).reshape(32, 4)
    words[:, 0] = np.arange(32)
    function = Function(HANDOVER.replace("GIVE", give).replace("TAKE", take), "k", memory)
    function.launch((1, 1, 1), (64, 1, 1), [address.to_bytes(8, "little")], 520, seed=seed)
    assert np.array_equal(words[:, 1], words[:, 0])


@pytest.mark.parametrize(
    ("give", "take"),
    [
        (f"{STORE} bar.arrive 2, 64;", "bar.sync 2, 64;"),
        (f"{STORE} {SIGNAL} %state, [s+512];", AWAIT),
        (
            """cp.async.cg.shared.global [%s], [%g], 16;
               cp.async.mbarrier.arrive.noinc.shared.b64 [s+512];""",
            AWAIT,
        ),
        (
            f"""{SIGNAL.replace("arrive", "arrive.expect_tx")} _, [s+512], 16;
                cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                  [%s], [%g], 16, [s+512];""",
            AWAIT,
        ),
    ],
)
def test_a_warp_hands_data_to_another(give, take):
    for seed in SEEDS:
        hand_over(give, take, seed)


@pytest.mark.parametrize(
    ("give", "take"),
    [
        (f"bar.arrive 2, 64; {STORE}", "bar.sync 2, 64;"),
        (f"{SIGNAL} _, [s+512]; {STORE}", AWAIT),
        (f"{STORE} {SIGNAL} _, [s+512]; {SIGNAL} _, [s+512];", AWAIT),
        (f"{STORE} {SIGNAL} _, [s+512]; ld.global.b32 %v, [%g+4];", AWAIT),
    ],
)
def test_what_follows_an_arrival_is_not_ordered(give, take):
    for seed in SEEDS:
        with pytest.raises(SimulationError) as caught:
            hand_over(give, take, seed)
        assert caught.value.kind in ("race", "unwritten", "phase")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"address": 8}, "address"),
        ({"sizes": (0, 4)}, "sizes"),
        ({"sizes": (2**32 + 1, 4)}, "sizes"),
        ({"sizes": (1,) * 6}, "6 dimensions"),
        ({"strides": (136,)}, "strides"),
        ({"strides": (2**40,)}, "strides"),
        ({"box": (64, 257)}, "to 256"),
        ({"box": (60, 8)}, "no multiple of 16"),
        ({"box": (128, 8)}, "more than its swizzle"),
        ({"swizzle": 16}, "not 32"),
        ({"element": 3}, "3 bytes"),
    ],
)
def test_the_drivers_limits_on_a_tensor_map(change, words):
    good = TensorMap(256, 2, (2**32, 4), (2**40 - 16,), (64, 256), 128)
    assert good.problem() is None and words in good._replace(**change).problem()
