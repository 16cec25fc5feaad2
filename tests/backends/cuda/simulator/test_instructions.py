"""Small hand-written kernels. Expected values come from the PTX specification."""

import numpy as np
import pytest

import terrace
from terrace.backends.cuda.simulator import Function, Memory, SimulationError

FRAME = """
.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry k(.param .u64 data) {
  .reg .pred %p<3>; .reg .b16 %h<3>; .reg .b32 %r<6>, %t, %s, %v; .reg .b64 %d<3>, %base, %g;
  .local .align 4 .b8 own[8];
  mov.u32 %t, %tid.x;  // %g and %s point at this thread's word, and %v is stored in the end.
  ld.param.u64 %base, [data];
  mad.wide.u32 %g, %t, 4, %base;
  mov.u32 %s, tile;
  mad.lo.s32 %s, %t, 4, %s;
  BODY
  st.global.b32 [%g], %v;
  ret;
}"""
LANES = np.arange(64)


def launch(body, threads=64, blocks=1, shared=256, **options):
    """Run on words that hold 100 and up."""
    memory = Memory()
    address = memory.allocate(4 * threads)
    words = memory.view(address, 4 * threads).view(np.uint32)
    words[:] = 100 + np.arange(threads)
    function = Function(FRAME.replace("BODY", body), "k", memory)
    parameters = [address.to_bytes(8, "little")]
    return words, function.launch((blocks, 1, 1), (threads, 1, 1), parameters, shared, **options)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("div.s32 %v, -7, 2;", -3),
        ("rem.s32 %v, -7, 2;", -1),
        ("mul.hi.s32 %v, -2, 3;", -1),
        ("mul.hi.u64 %d0, -1, 5; cvt.u32.u64 %v, %d0;", 4),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {%r0, %v}, %d0;", -1),
        ("shr.s32 %v, -8, 300;", -1),
        ("shl.b32 %v, 1, 32;", 0),
        ("bfe.s32 %v, 0x0F00, 8, 4;", -1),
        ("bfe.u32 %v, 0xABCD, 4, 8;", 0xBC),
        ("bfe.s32 %v, -1, 4, 0;", 0),
        ("prmt.b32 %v, 0x33221100, 0xF7665544, 0xF420;", 0xFF442200),
        ("clz.b64 %v, 1;", 63),
        ("brev.b32 %v, 0x103;", 0xC0800000),
        ("cvt.s16.s32 %h0, 0x18000; cvt.s32.s16 %v, %h0;", -0x8000),
        ("cvt.rzi.s32.f32 %v, 0f7F800000;", 2**31 - 1),
        ("cvt.rzi.u32.f32 %v, 0fC0000000;", 0),
        ("cvt.rzi.s32.f32 %v, 0f7FC00000;", 0),
        ("cvt.rni.s32.f32 %v, 0f40200000;", 2),
        ("cvt.rz.f32.s32 %v, 0x7FFFFFFF;", 0x4EFFFFFF),
        ("cvt.rn.f16x2.f32 %v, 0f3F800000, 0f40000000;", 0x3C004000),
        ("cvt.rz.bf16x2.f32 %v, 0f3F80FFFF, 0fBF80FFFF;", 0x3F80BF80),
        ("cvt.rna.tf32.f32 %v, 0f3F801000;", 0x3F802000),
        ("add.rz.f32 %v, 0f3F800000, 0fB0000000;", 0x3F7FFFFF),
        ("fma.rn.f32 %v, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),
        ("max.f32 %v, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("min.f32 %v, 0f00000000, 0f80000000;", 0x80000000),
        ("max.NaN.f32 %r0, 0f7FC00000, 0f3F800000; setp.nan.f32 %p0, %r0, %r0; FLAG", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f3F800000; FLAG", 0),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f3F800000; FLAG", 1),
        ("copysign.f32 %v, 0fBF800000, 0f40000000;", 0xC0000000),
        ("ex2.approx.ftz.f32 %v, 0fC3020000;", 0),
        ("st.local.b8 [own+3], 0x80; ld.local.s8 %v, [own+3];", -128),
        ("cvta.local.u64 %d0, own; st.b32 [%d0+4], %t; ld.local.b32 %v, [own+4];", LANES),
        ("shfl.sync.bfly.b32 %v, %t, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.idx.b32 %v, %t, 3, 0x181F, -1;", LANES // 8 * 8 + 3),
        ("shfl.sync.up.b32 %v, %t, 2, 0, -1;", np.where(LANES % 32 < 2, LANES, LANES - 2)),
        ("shfl.sync.down.b32 %r0|%p0, %t, 2, 31, -1; FLAG", LANES % 32 < 30),
        ("mov.b32 %v, 1; { .reg .b32 %v; mov.b32 %v, 2; }", 1),
    ],
)
def test_instruction(body, want):
    got = launch(body.replace("FLAG", "selp.b32 %v, 1, 0, %p0;"))[0]
    assert np.array_equal(got, np.broadcast_to(want, 64).astype(np.int64) % 2**32)


def test_threads_that_part_meet_again_at_a_shuffle():
    body = """
      mov.b32 %v, 0; mov.b32 %r0, %t;
      top: setp.eq.s32 %p0, %r0, 0; @!%p0 bra late;
      shfl.sync.bfly.b32 %v, %v, 1, 31, -1; bra done;
      late: add.s32 %v, %v, %r0; sub.s32 %r0, %r0, 1; bra top;
      done:"""
    other = LANES ^ 1
    assert np.array_equal(launch(body)[0], other * (other + 1) // 2)


def test_threads_that_have_ended_do_not_hold_up_a_barrier():
    body = """
      setp.ge.s32 %p0, %t, 40; @%p0 exit;
      st.shared.b32 [%s], %t; bar.sync 0; ld.shared.b32 %v, [tile+156];"""
    assert np.array_equal(launch(body)[0], np.where(LANES < 40, 39, 100 + LANES))


def test_a_warp_may_spin_until_another_one_writes():
    body = """
      setp.ge.s32 %p0, %t, 32; @%p0 bra set;
      spin: ld.volatile.shared.b32 %v, [tile]; setp.ne.s32 %p1, %v, 7; @%p1 bra spin; bra done;
      set: mov.b32 %v, 7; st.volatile.shared.b32 [tile], 7;
      done:"""
    assert set(launch(body)[0]) == {7}


@pytest.mark.parametrize(
    "add",
    [
        "atom.shared.add.s32 %v, [tile], 1;",
        """mov.b32 %r1, 0; again: mov.b32 %v, %r1; add.s32 %r0, %v, 1;
           atom.shared.cas.b32 %r1, [tile], %v, %r0; setp.ne.s32 %p0, %r1, %v; @%p0 bra again;""",
    ],
)
def test_atomics_take_turns(add):
    assert sorted(launch(f"st.shared.b32 [tile], 0; bar.sync 0; {add}")[0]) == list(LANES)


COPY = "cp.async.ca.shared.global [%s], [%g], 4; cp.async.commit_group;"
OTHER = "xor.b32 %r0, %s, 128; ld.shared.b32 %v, [%r0];"
"""Reads the other warp's word."""


def test_a_copy_fills_with_zeros_and_a_wait_leaves_the_latest_groups():
    body = f"""
      setp.lt.s32 %p0, %t, 32; selp.b32 %r1, 1, 0, %p0; selp.b64 %d0, %g, 0, %p0;
      cp.async.ca.shared.global [%s], [%d0], 4, %r1; cp.async.commit_group;
      cp.async.commit_group; cp.async.wait_group 1; bar.sync 0; {OTHER}"""
    assert np.array_equal(launch(body)[0], np.where(LANES < 32, 0, 68 + LANES))


@pytest.mark.parametrize(
    ("kind", "body", "words"),
    [
        ("bounds", "ld.global.b32 %v, [%g+4];", r"byte 256 of a buffer of 256, in thread \(63,"),
        ("bounds", "ld.global.b32 %v, [%g+-4];", "at address 0x"),
        ("bounds", "st.shared.b32 [%s+4], 1;", "byte 256 of 256 bytes of shared"),
        ("bounds", "st.local.b32 [own+8], 1;", "of local"),
        ("alignment", "ld.global.v2.b32 {%v, %r0}, [%g];", r"multiple of 8, in thread \(1,"),
        ("unwritten", "st.shared.b16 [%s], 1; ld.shared.b32 %v, [%s];", "unwritten"),
        ("in flight", f"{COPY} cp.async.wait_group 1; ld.shared.b32 %v, [%s];", "reads"),
        ("in flight", f"{COPY} st.shared.b32 [%s], 1;", "writes"),
        ("race", f"{COPY} bar.sync 0; cp.async.wait_all; {OTHER}", "another warp wrote"),
        ("race", f"st.shared.b32 [%s], 1; {OTHER}", "another warp wrote"),
        ("race", f"st.shared.b32 [%s], 1; bar.sync 0; {OTHER} {COPY}", "another warp read"),
        ("race", "st.shared.b32 [tile], %t;", "writes shared"),
        ("race", "ld.global.b32 %r0, [%base]; mov.b32 %v, %t;", "writes global"),
        ("deadlock", "setp.lt.s32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 1;", "waits"),
        ("deadlock", "setp.lt.s32 %p0, %t, 5; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "waits"),
        ("trap", "trap;", "stops"),
    ],
)
def test_report(kind, body, words):
    with pytest.raises(SimulationError, match=words) as caught:
        launch(body)
    assert caught.value.kind == kind and caught.value.location.line in (14, 15)


@pytest.mark.parametrize("threads", [32, 1024])
def test_a_barrier_does_not_order_blocks(threads):
    body = "ld.global.b32 %v, [%g]; bar.sync 0; add.s32 %v, %v, 1;"
    assert launch(body, threads)[0][0] == 101
    with pytest.raises(SimulationError, match="global memory that another"):
        launch(body, threads, blocks=2)


@pytest.mark.parametrize(
    ("store", "stride", "conflicts"),
    [
        ("b32 [%r0], 1", 4, 0),
        ("b32 [%r0], 1", 0, 0),
        ("b16 [%r0], 1", 2, 0),
        ("b32 [%r0], 1", 8, 1),
        ("b32 [%r0], 1", 128, 31),
        ("b32 [%r0], 1", 132, 0),
        ("v4.b32 [%r0], {1, 1, 1, 1}", 16, 0),
        ("v4.b32 [%r0], {1, 1, 1, 1}", 128, 28),
    ],
)
def test_bank_conflicts(store, stride, conflicts):
    body = f"mul.lo.s32 %r0, %t, {stride}; st.shared.{store};"
    (found,) = launch(body, 32, shared=8192, count_conflicts=True)[1]
    assert (found.requests, found.conflicts) == (1, conflicts)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("nanosleep.u32 1;", terrace.UnsupportedError),
        ("add.sat.s32 %v, %t, %t;", terrace.UnsupportedError),
        ("add.s32 %v, %t;", terrace.UnsupportedError),
        ("add.s32 %v, %t, %nothing;", terrace.ParseError),
        ("add.s32 %v, %t, %d0;", terrace.ParseError),
        ("bra nowhere;", terrace.ParseError),
        ("{", terrace.ParseError),
    ],
)
def test_what_it_does_not_know_is_an_error(body, error):
    with pytest.raises(error):
        launch(body)
