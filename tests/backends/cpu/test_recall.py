import os

import numpy as np
import pytest

import terrace
from terrace import api
from terrace.backends.cpu import recall
from terrace.ir import syntax
from terrace.ir.pipeline import Observer

SCALE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %y = arith.mulf %x, %w : tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func @"other one"(%x: tensor<4xf32>) -> (tensor<4xf32>, f32) {
  %c = arith.constant 7.0 : f32
  return %x, %c : tensor<4xf32>, f32
}"""
COUNTERS = """memref.global "private" @from_five : memref<i64> = dense<5>
memref.global "private" @from_zero : memref<i64> = dense<0>
func.func @main() -> (i64, i64) {
  %p = memref.get_global @from_five : memref<i64>
  %q = memref.get_global @from_zero : memref<i64>
  %a = memref.load %p[] : memref<i64>
  %b = memref.load %q[] : memref<i64>
  %sum = arith.addi %a, %b : i64
  memref.store %sum, %q[] : memref<i64>
  memref.store %b, %p[] : memref<i64>
  return %a, %b : i64, i64
}"""
LOOKUP = f"""// A comment.
func.func @main(%x: memref<?xf32, strided<[?]>>, %i: index) -> f32 {{
{" " * 90}%y = memref.load %x[%i] : memref<?xf32, strided<[?]>>
  return %y : f32
}}"""
EXTERNAL = """func.func private @rtclock() -> f64
func.func @main() -> f64 {
  %y = func.call @rtclock() : () -> f64
  return %y : f64
}"""
ONES = np.ones(4, np.float32)


@pytest.fixture
def write(tmp_path, request):
    def write(text, name="model.mlir"):
        """The test's name keeps its program apart from other tests' in the shared cache."""
        (tmp_path / name).write_text(f"{text}\n// {request.node.name}")
        return tmp_path / name

    return write


def is_stored(path, **options):
    return isinstance(api.recall(path, api.Options(**options)), terrace.Program)


def test_a_second_compile_comes_from_the_cache(write):
    path = write(SCALE)
    assert not is_stored(path)
    cold = terrace.compile(path)
    assert is_stored(path) and is_stored(path, threads=1)
    warm = terrace.compile(path)
    assert warm(ONES).tolist() == cold(ONES).tolist() == [1, 2, 3, 4]
    assert repr(warm) == repr(cold)


def test_a_change_that_keeps_size_and_time_is_seen(write):
    terrace.compile(path := write(SCALE))
    before = path.stat()
    write(SCALE.replace("4.0", "9.0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert terrace.compile(path)(ONES).tolist() == [1, 2, 3, 9]


def test_every_window_of_a_file_counts(write, monkeypatch):
    monkeypatch.setattr(recall, "_WINDOW", 4096)
    padding = "// ...\n" * 2000
    terrace.compile(path := write(padding + SCALE + padding))
    assert is_stored(path)
    assert not is_stored(write(padding + SCALE.replace("4.0", "9.0") + padding))


def test_a_file_that_changes_before_it_is_parsed_is_not_stored(write, monkeypatch):
    path, parse = write(SCALE), syntax.parse_bytes

    def racing(*arguments):
        with path.open("r+") as file:
            file.write(SCALE.replace("4.0", "9.0"))
        return parse(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(syntax, "parse_bytes", racing)
        assert terrace.compile(path)(ONES)[3] == 9
    assert terrace.compile(write(SCALE))(ONES)[3] == 4


def test_options_are_part_of_the_key(write):
    terrace.compile(path := write(SCALE))
    for options in {"strict": True}, {"donate": (0,)}, {"entry": "other one"}, {"arch": "neon"}:
        assert not is_stored(path, **options)
    for _ in range(2):
        assert terrace.compile(path, entry="other one")(ONES)[1] == 7
        assert terrace.compile(path, donate=[0]).signature.parameters[0].is_donated
    assert not terrace.compile(path).signature.parameters[0].is_donated


def test_each_program_starts_with_its_own_initial_globals(write):
    path = write(COUNTERS)
    for _ in range(3):
        program = terrace.compile(path)
        assert [tuple(map(int, program())) for _ in range(3)] == [(5, 0), (0, 5), (5, 5)]
    assert is_stored(path)


def test_errors_name_the_file_that_was_given_and_its_line(write):
    def errors(program):
        with pytest.raises(terrace.ExecutionError) as fault:
            program(ONES, 4)
        with pytest.raises(terrace.InputError) as misuse:
            program(ONES)
        return f"{fault.value}\n{misuse.value}"

    first, second = write(LOOKUP, "first.mlir"), write(LOOKUP, "second.mlir")
    cold = errors(terrace.compile(first))
    assert f"{first}:3:" in cold and f"{first}:2:1:" in cold and "memref.load %x[%i]" in cold
    assert is_stored(second)
    warm = terrace.compile(second)
    assert errors(warm) == cold.replace("first.mlir", "second.mlir")
    assert warm(np.arange(8, dtype=np.float32)[::2], 3) == 6


def test_programs_that_call_python_are_not_stored(write):
    terrace.compile(path := write(EXTERNAL))
    assert not is_stored(path)
    for answer in 1.0, 2.0:
        assert terrace.compile(path, externals={"rtclock": lambda x=answer: x})() == answer


def test_a_wrong_external_is_refused_though_the_program_is_stored(write):
    terrace.compile(path := write(SCALE))
    with pytest.raises(terrace.InputError, match="cannot bind"):
        terrace.compile(path, externals={"missing": print})


def test_a_damaged_entry_is_compiled_again(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path / "cache"))
    terrace.compile(path := write(SCALE))
    weights = np.float32([1, 2, 3, 4]).tobytes()
    for entry in (tmp_path / "cache").rglob("*.entry"):
        entry.write_bytes(entry.read_bytes().replace(weights, bytes(len(weights))))
    assert not is_stored(path)
    assert terrace.compile(path)(ONES).tolist() == [1, 2, 3, 4]


def test_observers_and_the_switch_bypass_it(write, monkeypatch):
    terrace.compile(path := write(SCALE))
    seen, observer = [], Observer()
    observer.before = lambda step, module: seen.append(step.name)
    api.build(path, api.Options(), [observer])
    assert "fuse" in seen
    monkeypatch.setenv("TERRACE_CACHE_PROGRAMS", "0")
    assert not is_stored(path)
