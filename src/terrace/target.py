"""What the compiler knows of a CPU or a GPU: enough to size tiles and to generate code for it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from terrace import system
from terrace.errors import InputError, UnsupportedError


@dataclass(frozen=True, slots=True)
class CpuTarget:
    """A CPU to compile for. `triple`, `cpu` and `features` are spelled as LLVM spells them."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    fma_units: int
    """Vector multiply-adds that can start in one cycle."""
    fma_latency: int
    """Cycles until one finishes: `fma_units * fma_latency` accumulators keep a core busy."""
    l1_bytes: int
    l2_bytes: int
    cores: int
    """Threads that can run at once. It may size tasks, but never orders a reduction."""

    @property
    def architecture(self) -> str:
        """`x86_64` or `aarch64`."""
        return self.triple.partition("-")[0]

    @property
    def has_fma(self) -> bool:
        """Whether a multiply-add with one rounding is an instruction."""
        return self.architecture == "aarch64" or self.has("fma")

    @property
    def has_free_masks(self) -> bool:
        """Whether a load or store of some lanes costs no more than one of all."""
        return self.has("avx512bw") and self.has("avx512vl")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def runs_on(self, machine: CpuTarget) -> bool:
        """Whether `machine` has every instruction that code for this target may use."""
        needed = [feature[1:] for feature in self.features.split(",") if feature.startswith("+")]
        return self.architecture == machine.architecture and all(map(machine.has, needed))


_X86 = "x86_64-unknown-linux-gnu"
_ARM = "aarch64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"

PRESETS = {
    "x86-64": CpuTarget(_X86, "x86-64", "+sse2", 16, 16, 2, 4, 32 << 10, 256 << 10, 8),
    "avx2": CpuTarget(_X86, "x86-64-v3", _AVX2, 32, 16, 2, 4, 32 << 10, 512 << 10, 8),
    "avx512": CpuTarget(_X86, "x86-64-v4", _AVX512, 64, 32, 2, 4, 32 << 10, 1 << 20, 8),
    "neon": CpuTarget(_ARM, "generic", "+neon,+fp-armv8", 16, 32, 4, 4, 64 << 10, 1 << 20, 8),
}
"""Typical machines. Code for one of them is the same wherever it is compiled."""


def named(arch: str) -> CpuTarget:
    """The preset called `arch`, or this machine for `native`."""
    if arch == "native":
        return host()
    if arch not in PRESETS:
        known = ", ".join(["native", *PRESETS])
        raise InputError(f"there is no CPU architecture {arch!r}", fix=f"choose one of {known}")
    return PRESETS[arch]


@functools.cache
def host() -> CpuTarget:
    """The machine that this process runs on."""
    import llvmlite.binding as llvm  # pyright: ignore[reportMissingTypeStubs]

    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features().flatten()
    enabled = set(features.split(","))
    if "linux" not in triple or not triple.startswith(("x86_64", "aarch64")):
        raise UnsupportedError(
            f"the cpu target needs Linux on x86-64 or AArch64, and this is {triple}",
            fix="use the reference target",
        )
    if triple.startswith("aarch64"):
        nearest = PRESETS["neon"]
    elif enabled.issuperset(_AVX512.split(",")):
        nearest = PRESETS["avx512"]
    else:
        nearest = PRESETS["avx2" if enabled >= {"+avx2", "+fma"} else "x86-64"]
    return replace(
        nearest,
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features,
        l1_bytes=system.cache_bytes(1, nearest.l1_bytes),
        l2_bytes=system.cache_bytes(2, nearest.l2_bytes),
        cores=system.usable_cores(),
    )


@dataclass(frozen=True, slots=True)
class GpuTarget:
    """An NVIDIA GPU to compile for. `arch` is spelled as `ptxas` spells it."""

    arch: str
    shared_bytes: int
    """The most shared memory that one block may have. A multiprocessor has 1 KB more."""
    resident_threads: int
    resident_blocks: int
    """The most that one multiprocessor holds at once."""
    multiprocessors: int
    """Of a typical card. It only sizes tiles."""

    @property
    def has_warp_groups(self) -> bool:
        """Whether it has `wgmma`, and a copy engine (TMA) to feed that."""
        return self.arch == "sm_90"


GPUS = {
    "sm_80": GpuTarget("sm_80", 163 << 10, 2048, 32, 108),
    "sm_86": GpuTarget("sm_86", 99 << 10, 1536, 16, 84),
    "sm_87": GpuTarget("sm_87", 163 << 10, 1536, 16, 16),
    "sm_89": GpuTarget("sm_89", 99 << 10, 1536, 24, 128),
    "sm_90": GpuTarget("sm_90", 227 << 10, 2048, 32, 132),
}


def gpu_named(arch: str) -> GpuTarget:
    if arch not in GPUS:
        known = ", ".join(GPUS)
        raise InputError(f"there is no GPU architecture {arch!r}", fix=f"choose one of {known}")
    return GPUS[arch]


KERNELS = "cp-async", "tma", "specialized", "persistent", "clustered"
"""The kinds of kernel for a contraction on sm_90. Each adds one thing to the one before."""


@dataclass(frozen=True, slots=True)
class Tuning:
    """Choices for a GPU's contractions that replace the compiler's own."""

    tile: tuple[int, int, int] | None = None
    """A block's rows, columns and terms of the sum, each a power of two."""
    warps: tuple[int, int] | None = None
    """How many warps share a block's rows, and its columns, on the tensor cores."""
    stages: int | None = None
    kernel: str | None = None
    """One of `KERNELS`. With any but the first, the other choices apply only where TMA is used."""

    def __post_init__(self) -> None:
        if self.kernel not in (None, *KERNELS):
            fix = f"choose one of {', '.join(KERNELS)}"
            raise InputError(f"there is no kind of kernel {self.kernel!r}", fix=fix)

    def allows(self, kind: str) -> bool:
        """Whether a kernel may have what the kind called `kind` adds."""
        return self.kernel is None or KERNELS.index(kind) <= KERNELS.index(self.kernel)
