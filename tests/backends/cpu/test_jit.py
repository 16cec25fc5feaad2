"""Compiling LLVM IR, caching and loading its code, and the runtime that it calls."""

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from llvm_objects import call, constant

from terrace import target
from terrace.backends import cache
from terrace.backends.cpu import jit, runtime
from terrace.errors import UnsupportedError

HOST = target.host()


def test_objects_link_with_each_other_libc_and_imports():
    main = """
    @digits = private constant [3 x i8] c"40\\00"
    declare i32 @g()
    declare i32 @add(i32, i32)
    declare i32 @atoi(ptr)
    define i32 @f() {
      %a = call i32 @g()
      %b = call i32 @atoi(ptr @digits) nobuiltin
      %c = call i32 @add(i32 %a, i32 %b)
      ret i32 %c
    }"""
    other = "define i32 @g() { ret i32 2 }"
    add = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(lambda a, b: a + b)
    objects = jit.compile_objects([main, other, other], HOST)
    assert call(objects, {"add": ctypes.cast(add, ctypes.c_void_p).value}) == 42


def test_missing_symbol_is_an_error():
    ir = "declare i32 @nowhere() define i32 @f() { %x = call i32 @nowhere() ret i32 %x }"
    with pytest.raises(UnsupportedError, match="'nowhere'"):
        call([jit.compile_object(ir, HOST)])


def test_invalid_ir_is_an_exception():
    with pytest.raises(RuntimeError, match="dominate"):
        jit.compile_object(
            "define i32 @f() { %x = add i32 %y, 1 %y = add i32 1, 1 ret i32 %x }", HOST
        )


def test_support_library_calls_resolve():
    ir = """
    @n = global i32 3
    define i32 @f() {
      %n = load volatile i32, ptr @n
      %p = call float @llvm.powi.f32.i32(float 2.0, i32 %n)
      %w = fptosi float %p to i128
      %q = sdiv i128 800000000000000000000000, %w
      %r = srem i128 %q, 1000003
      %x = trunc i128 %r to i32
      ret i32 %x
    }"""
    assert call([jit.compile_object(ir, HOST)]) == 10**23 % 1000003


def test_code_is_unmapped_with_its_library():
    def executable(address):
        maps = re.findall(r"^(\w+)-(\w+) ..x", Path("/proc/self/maps").read_text(), re.M)
        return any(int(low, 16) <= address < int(high, 16) for low, high in maps)

    library = runtime.load([jit.compile_object(constant(1), HOST)], ["f"])
    address = library.address("f")
    assert executable(address)
    del library
    gc.collect()
    assert not executable(address)


def test_threads_compile_and_load_at_once():
    with ThreadPoolExecutor(8) as threads:
        got = threads.map(lambda n: call(jit.compile_objects([constant(n)], HOST)), range(24))
    assert list(got) == list(range(24))


@pytest.mark.parametrize(
    ("arch", "pattern", "count"),
    [("avx512", "vfmadd.*zmm", 1), ("avx2", "vfmadd.*ymm", 2), ("neon", "fmla", 4)],
)
def test_vectors_fill_the_registers(arch, pattern, count):
    ir = """define void @f(ptr %p) {
      %x = load <16 x float>, ptr %p
      %y = call <16 x float> @llvm.fmuladd(<16 x float> %x, <16 x float> %x, <16 x float> %x)
      store <16 x float> %y, ptr %p
      ret void
    }"""
    assert len(re.findall(pattern, jit.assembly(ir, target.named(arch)))) == count


def test_tiny_loops_unroll_and_invariants_leave_the_others():
    loop = """define void @f(ptr %p, float %a) {
    entry:
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      %at = getelementptr float, ptr %p, i64 %i
      %square = fmul float %a, %a
      store float %square, ptr %at
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, TRIPS
      br i1 %more, label %loop, label %done
    done:
      ret void
    }"""
    assert "phi" not in jit.optimized_ir(loop.replace("TRIPS", "3"), HOST)
    long = jit.optimized_ir(loop.replace("TRIPS", "3000"), HOST)
    assert long.index("fmul") < long.index("phi")
    assert long.count("store") == 1


def test_each_distinct_module_compiles_once_for_each_target(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path))

    stored, put = [], cache.Cache.put
    monkeypatch.setattr(cache.Cache, "put", lambda *given: stored.append(put(*given)))

    def compiled(numbers, machine=HOST):
        stored.clear()
        jit.compile_objects(map(constant, numbers), machine)
        return len(stored)

    assert [compiled([1, 2, 1]), compiled([1, 2, 3])] == [2, 1]
    assert compiled([1], target.named("neon")) == 1


@pytest.mark.parametrize("arch", target.PRESETS)
def test_runtime_compiles_for_every_preset(arch):
    machine = target.named(arch)
    assert "terrace_launch:" in jit.assembly(runtime.source(machine.architecture), machine)


def convert(values, source, result, dtype):
    """Convert with the oldest instruction set, which leaves the most to the runtime."""
    opcode = "fpext" if np.dtype(dtype).itemsize > values.itemsize else "fptrunc"
    ir = f"""define void @f(ptr %from, ptr %to) {{
    entry:
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      %x_at = getelementptr {source}, ptr %from, i64 %i
      %y_at = getelementptr {result}, ptr %to, i64 %i
      %x = load {source}, ptr %x_at
      %y = {opcode} {source} %x to {result}
      store {result} %y, ptr %y_at
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, {values.size}
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}"""
    oldest = next(preset for preset in target.PRESETS.values() if preset.runs_on(HOST))
    library = runtime.load([jit.compile_object(ir, oldest)], ["f"])
    out = np.empty(values.size, dtype)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address("f"))
    function(values.ctypes.data, out.ctypes.data)
    return out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_f16_rounds_to_nearest_even():
    narrow, dtype = "half", np.float16
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    np.testing.assert_array_equal(convert(every, narrow, "float", "f4"), every.astype("f4"))
    infinity = int(np.array(np.inf, dtype).view(np.uint16))
    lower = np.arange(infinity)
    steps = every[: infinity + 1].astype("f8")
    steps[-1] = 2 * steps[-2] - steps[-3]
    for wide, kind in ("float", "f4"), ("double", "f8"):
        ties = ((steps[:-1] + steps[1:]) / 2).astype(kind)
        values = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
        values = np.append(values, np.array([np.finfo(kind).max, np.inf], kind))
        want = np.concatenate([lower, lower + lower % 2, lower + 1, [infinity] * 2])
        got = convert(np.concatenate([values, -values]), wide, narrow, np.uint16)
        np.testing.assert_array_equal(got, np.concatenate([want, want | 0x8000]))
        assert np.isnan(convert(np.array([np.nan], kind), wide, narrow, dtype))
