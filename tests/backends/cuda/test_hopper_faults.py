"""Each fault that is planted in our sm_90 matmul is reported: by the simulator, or by `ptxas`."""

import re

import pytest
from on_gpu import needs_ptxas, ptx_of, spoil_ptx
from on_hopper import Product

import terrace
from terrace.backends.cuda import ptxas, resources
from terrace.target import GPUS

PRODUCT = Product({"m": 64, "n": 128, "k": 256})


@pytest.fixture(scope="module")
def program():
    return PRODUCT.lowered((64, 128, 64), 2).link()


def test_it_is_right(program):
    PRODUCT.check(program)


STAGE_BYTES = hex(2 * 64 * (64 + 128))
FAULTS = {
    "a wrong phase": (r"(selp\.b32 %r\d+), 1, 0", r"\1, 0, 1", {"deadlock", "unwritten", "phase"}),
    "a phase that never turns": (r"xor\.pred (%p\d+, %p\d+), (%p\d+)", r"or.pred \1, \2", None),
    "too few bytes": (STAGE_BYTES, hex(2 * 64 * 64), {"bytes", "in flight"}),
    "too many bytes": (STAGE_BYTES, "0x8000", {"bytes", "deadlock"}),
    "no proxy fence": (r"fence\.proxy\.async\S*;", "", {"fence"}),
    "no wgmma fence": (r"wgmma\.fence\S*;", "", {"fence"}),
    "a buffer released early": (r"wait_group\.sync\.aligned 1", "wait_group.sync.aligned 2", None),
    "a swizzle of 64 bytes": ("0x40000040", "0x80000040", {"swizzle"}),
    "a store left running": (r"cp\.async\.bulk\.wait_group 0;", "", {"in flight"}),
}
ORDERING = {"phase", "race", "in flight", "deadlock"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(program, monkeypatch, fault):
    pattern, replacement, kinds = FAULTS[fault]
    spoil_ptx(monkeypatch, pattern, replacement)
    with pytest.raises(terrace.ExecutionError) as caught:
        program(*PRODUCT.operands())
    assert caught.value.__cause__.kind in (kinds or ORDERING)


@needs_ptxas
@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_a_large_product_neither_spills_nor_is_serialized(element):
    (ptx,) = ptx_of(Product(dict.fromkeys("mnk", 4096), element=element).lowered())
    cubin = ptxas.assemble(ptx, "sm_90")
    assert (cubin.spill_bytes, cubin.stack_bytes, cubin.warnings) == (0, 0, ())
    # The consumers would wait for ever for registers that the block did not start with.
    producer, consumer = map(int, re.findall(r"setmaxnreg\S* (\d+)", ptx))
    assert producer + 2 * consumer <= 3 * cubin.registers


@needs_ptxas
def test_serialized_contractions_draw_a_warning_and_a_note(monkeypatch):
    compilation, assemble = PRODUCT.lowered((64, 64, 64), 2), ptxas.assemble

    def touched(ptx, arch):
        """Changes a sum while it is in flight."""
        first = re.search(r"wgmma\.mma_async\S* \{(%r\d+)", ptx)[1]
        commit = "wgmma.commit_group.sync.aligned;"
        return assemble(ptx.replace(commit, f"{commit} neg.f32 {first}, {first};"), arch)

    monkeypatch.setattr(ptxas, "assemble", touched)
    with pytest.warns(RuntimeWarning, match=r"run slowly.*C75"):
        remarks = [
            *resources.with_resources(
                compilation.context.remarks, compilation.module, GPUS["sm_90"]
            )
        ]
    assert any("C75" in note.message for remark in remarks for note in remark.notes)
