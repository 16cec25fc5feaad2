"""Saved programs and pickles."""

import gc
import json
import os
import pickle
import signal
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from new_process import run_python

import terrace
from terrace import compilation, target
from terrace.backends import cache
from terrace.backends.cuda.runtime import bindings
from terrace.backends.saved import file
from terrace.cli.main import main
from terrace.reuse import Saved

FORMAT_1 = Path(__file__).with_name("saved") / "format1.terrace"
RNG = np.random.default_rng(0)
W = RNG.standard_normal((70, 96), np.float32)
BIAS = RNG.standard_normal((2, 70), np.float32)
X = RNG.standard_normal((2, 96), np.float32)
LAYER = f"""func.func @main(%x: tensor<2x96xf32>, %i: index) -> (tensor<2x70xf32>, f32) {{
  %w = arith.constant dense_resource<w> : tensor<70x96xf32>
  %b = arith.constant dense<"0x{BIAS.tobytes().hex()}"> : tensor<2x70xf32>
  %e = tensor.empty() : tensor<96x70xf32>
  %t = linalg.transpose ins(%w : tensor<70x96xf32>) outs(%e : tensor<96x70xf32>)
    permutation = [1, 0]
  %y = linalg.matmul ins(%x, %t : tensor<2x96xf32>, tensor<96x70xf32>)
    outs(%b : tensor<2x70xf32>) -> tensor<2x70xf32>
  %one = tensor.extract %x[%i, %i] : tensor<2x96xf32>
  return %y, %one : tensor<2x70xf32>, f32
}}
{{-# dialect_resources: {{ builtin: {{ w: "0x04000000{W.tobytes().hex()}" }} }} #-}}"""
STEP = """memref.global "private" @count : memref<3xi64> = dense<5>
memref.global "private" @pair : memref<2xi64> = dense<[1, 2]>
func.func @unused() { return }
func.func @step(%x: tensor<4xf32>) -> (tensor<4xf32>, i64, i64) {
  %c1 = arith.constant 1 : index
  %count = memref.get_global @count : memref<3xi64>
  %pair = memref.get_global @pair : memref<2xi64>
  %a = memref.load %count[%c1] : memref<3xi64>
  %b = memref.load %pair[%c1] : memref<2xi64>
  %sum = arith.addi %a, %b : i64
  memref.store %sum, %count[%c1] : memref<3xi64>
  memref.store %a, %pair[%c1] : memref<2xi64>
  %seven = arith.constant 7.0 : f32
  %y = tensor.insert %seven into %x[%c1] : tensor<4xf32>
  return %y, %a, %b : tensor<4xf32>, i64, i64
}"""
EXTERNAL = """func.func private @f(f64) -> f64
func.func @main(%x: f64) -> f64 {
  %y = func.call @f(%x) : (f64) -> f64
  return %y : f64
}"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    (path := tmp_path_factory.mktemp("layer") / "layer.mlir").write_text(LAYER)
    return path


@pytest.fixture(scope="module")
def saved(source):
    terrace.compile(source).save(path := source.with_suffix(".terrace"))
    return path


@pytest.fixture
def compiled(monkeypatch):
    """The options of each compilation that takes the road from now on."""
    seen, lower = [], compilation.Compilation.lower

    def watched(self, *arguments):
        seen.append(self.options)
        lower(self, *arguments)

    monkeypatch.setattr(compilation.Compilation, "lower", watched)
    monkeypatch.setenv("TERRACE_CACHE_PROGRAMS", "0")
    return seen


def check_layer(program):
    y, one = program(X, 1)
    np.testing.assert_allclose(y, X @ W.T + BIAS, atol=1e-4)
    assert one == X[1, 1]


def description(data):
    return json.loads(data[72 : 72 + int.from_bytes(data[64:72], "little")])


def rewritten(path, to, change):
    """A copy with another description, and the checksum that goes with it."""
    found = description(data := path.read_bytes())
    change(found)
    text = json.dumps(found).encode()
    text += b" " * (-(8 + len(text)) % 64)
    blocks = data[72 + int.from_bytes(data[64:72], "little") :]
    payload = len(text).to_bytes(8, "little") + text + blocks
    to.write_bytes(file.header([memoryview(payload)]) + payload)
    return to


def test_loading_compiles_nothing_and_maps_the_weights(saved, compiled):
    check_layer(program := terrace.load(saved))
    assert not compiled
    mapped = [
        line for line in Path("/proc/self/maps").read_text().split("\n") if str(saved) in line
    ]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in mapped]
    weights = max(program.origin.contents.native.image.globals, key=lambda each: each.nbytes)
    assert weights.nbytes >= W.nbytes and any(weights.ctypes.data in each for each in ranges)


def test_a_weight_is_stored_once_and_as_bytes(saved):
    data = saved.read_bytes()
    assert data.count(W[33, 44].tobytes()) == 1 and data.count(BIAS.tobytes()) == 1
    assert BIAS.tobytes()[-8:].hex().encode() not in data.lower()


@pytest.mark.parametrize("way", ["module", "warm", "loaded", "reference", "cuda-sim"])
def test_any_program_saves(way, source, saved, tmp_path):
    if way == "loaded":
        program = terrace.load(saved)
    elif way == "warm":
        (copy := tmp_path / "copy.mlir").write_text(LAYER)
        program = terrace.compile(copy)
        copy.write_text("gone")
    else:
        program = terrace.compile(terrace.parse(LAYER), target=way.replace("module", "cpu"))
    program.save(path := tmp_path / "again.terrace")
    loaded = terrace.load(path)
    assert loaded.target == program.target
    check_layer(loaded)
    check_layer(terrace.load(path, target="reference"))
    check_layer(pickle.loads(pickle.dumps(program)))


def test_a_program_does_not_hold_the_weights_that_it_packed():
    module = terrace.parse(LAYER)
    (held,) = (op.value.blob for op in module.walk() if hasattr(getattr(op, "value", 0), "blob"))
    memory, program = weakref.ref(held.data.base), terrace.compile(module)
    del module, held
    gc.collect()
    assert memory() is None
    assert program.origin.contents.source.weights["w"].restored().tobytes() == W.tobytes()


@pytest.mark.parametrize("change", ["release", "instructions", "cores"])
def test_another_release_or_machine_compiles_again(change, saved, compiled, monkeypatch):
    data = saved.read_bytes()
    here = target.host()
    if change == "release":
        monkeypatch.setattr(cache, "_compiler_fingerprint", lambda: b"later")
    else:
        fewer = {"features": ",".join(here.features.split(",")[:-1])}
        other = replace(here, **({"cores": here.cores + 1} if change == "cores" else fewer))
        monkeypatch.setattr(target, "host", lambda: other)
    check_layer(program := terrace.load(saved))
    assert len(compiled) == 1 and saved.read_bytes() == data
    with pytest.raises(terrace.ExecutionError, match=r"layer.mlir:9:10: .*\n.*%one = tensor.ext"):
        program(X, 2)


def test_compiling_again_is_cached(saved, tmp_path, compiled, monkeypatch):
    monkeypatch.delenv("TERRACE_CACHE_PROGRAMS")
    old = rewritten(saved, tmp_path / "old", lambda found: found["native"].update(compiler="old"))
    for _ in range(2):
        check_layer(terrace.load(old))
    assert len(compiled) == 1


def test_a_file_for_a_foreign_architecture_is_made_here_and_never_run(source, tmp_path, compiled):
    foreign = "neon" if target.host().architecture == "x86_64" else "avx2"
    assert not main(["compile", str(source), "--arch", foreign, "-o", str(tmp_path / "m.terrace")])
    check_layer(terrace.load(tmp_path / "m.terrace"))
    assert [options.arch for options in compiled] == [foreign, None]


@pytest.mark.parametrize("keywords", [{}, {"target": "reference"}])
def test_keywords_are_kept_and_globals_start_afresh(keywords, tmp_path):
    program = terrace.compile(terrace.parse(STEP), entry="step", donate=[0], strict=True)
    program(np.zeros(4, np.float32))
    program.save(tmp_path / "step.terrace")
    loaded = terrace.load(tmp_path / "step.terrace", **keywords)
    assert repr(loaded).endswith("donate=[0]>") and loaded.origin.contents.keywords["strict"]
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        calls = [each(np.zeros(4, np.float32)) for _ in range(2)]
        assert [(y[1], a, b) for y, a, b in calls] == [(7, 5, 2), (7, 7, 5)]


def test_a_saved_file_is_a_source_with_the_keywords_of_that_compile(tmp_path):
    terrace.compile(terrace.parse(STEP), entry="step", donate=[0]).save(path := tmp_path / "step")
    assert terrace.compile(path)(x := np.zeros(4, np.float32))[0][1] == 7 and not x.any()


def test_externals_are_given_again_but_travel_in_a_pickle(tmp_path):
    program = terrace.compile(terrace.parse(EXTERNAL), externals={"f": abs}, threads=1)
    program.save(path := tmp_path / "f.terrace")
    with pytest.raises(terrace.InputError, match="external function 'f'"):
        terrace.load(path)
    assert terrace.load(path, externals={"f": lambda x: x + 1})(-3.0) == -2
    again = pickle.loads(pickle.dumps(program))
    assert again(-3.0) == 3 and again.origin.keywords["threads"] == 1


def test_every_release_opens_format_1(compiled):
    """The file stays as it is: never make it again."""
    program = terrace.load(FORMAT_1)
    weights = np.arange(33 * 40, dtype=np.float32).reshape(33, 40) % 17
    x = np.arange(80, dtype=np.float32).reshape(2, 40)
    assert (program(x) == x @ weights.T + np.arange(66).reshape(2, 33)).all()
    assert description(FORMAT_1.read_bytes())["weights"]["w"]["layout"] and compiled


def test_any_damage_is_refused(saved, tmp_path):
    data, path = saved.read_bytes(), tmp_path / "damaged.terrace"
    for at in [*range(72), *range(72, len(data), 997), len(data) - 1]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(terrace.InputError, match=r"damaged|truncated|newer format"):
            terrace.load(path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data: b"", "truncated: it has only 0 bytes"),
        (lambda data: data[:30], "truncated: it has only 30 bytes"),
        (lambda data: data[:-1], r"truncated: it has \d+ of \d+ bytes"),
        (lambda data: data + b"\n", r"damaged: it has \d+ bytes"),
        (lambda data: data.replace(W[33, 44].tobytes(), bytes(4)), "damaged: its checksum"),
        (lambda data: data[:8] + b"\2" + data[9:], "newer format 2.*\nfix: upgrade"),
        (lambda data: LAYER.encode(), "not a saved program"),
        (lambda data: pickle.dumps(print), "not a saved program"),
    ],
)
def test_a_refusal_has_its_reason(change, reason, saved, tmp_path):
    (path := tmp_path / "bad.terrace").write_bytes(change(saved.read_bytes()))
    for opens in terrace.load, terrace.compile:
        with pytest.raises(terrace.InputError, match=reason):
            opens(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda found: found.clear(),
        lambda found: found["keywords"].update(donate=3),
        lambda found: found.update(ir=[0, 1 << 40]),
        lambda found: found.update(places=found["ir"]),
        lambda found: found["weights"]["w"]["layout"].update(shape=[1]),
    ],
)
def test_a_malformed_description_is_refused(change, saved, tmp_path):
    with pytest.raises(terrace.InputError, match="damaged: its description is malformed"):
        terrace.load(rewritten(saved, tmp_path / "bad", change), target="reference")


@pytest.mark.parametrize("count", [1, 2, 1000, 4099])
def test_a_splat_global_is_filled_to_its_end(count, tmp_path):
    type = f"memref<{count}xi16>"
    text = f"""memref.global "private" @g : {type} = dense<259>
    func.func @main(%out: {type}) {{
      %g = memref.get_global @g : {type}
      memref.copy %g, %out : {type} to {type}
      return
    }}"""
    terrace.compile(terrace.parse(text)).save(path := tmp_path / "splat.terrace")
    terrace.load(path)(out := np.zeros(count, np.int16))
    assert out.tolist() == [259] * count


def test_a_global_that_does_not_fit_in_memory_is_refused(tmp_path):
    def enlarge(found):
        for each in found["native"]["globals"]:
            each[1] = 2**48

    terrace.compile(terrace.parse(STEP), entry="step").save(path := tmp_path / "step.terrace")
    with pytest.raises(terrace.InputError, match="needs more memory than there is"):
        terrace.load(rewritten(path, tmp_path / "vast", enlarge))


def test_wrong_paths(saved, tmp_path):
    with pytest.raises(terrace.InputError, match="a saved program, not MLIR"):
        terrace.parse(saved.read_bytes())
    program = terrace.load(saved)
    for wrong, reason in (
        (tmp_path, "folder|directory"),
        (tmp_path / "a/b", "[Nn]o "),
        (3, "a path"),
    ):
        for function in terrace.load, program.save:
            with pytest.raises(terrace.InputError, match=reason):
                function(wrong)


def test_a_program_outlives_the_file_that_it_maps(saved, tmp_path):
    (path := tmp_path / "m.terrace").write_bytes(saved.read_bytes())
    (program := terrace.load(path)).save(path)
    assert path.read_bytes() == saved.read_bytes()
    terrace.compile(terrace.parse(EXTERNAL), target="reference").save(path)
    check_layer(program)


def test_a_failed_or_killed_write_leaves_the_old_file(saved, tmp_path):
    (path := tmp_path / "m.terrace").write_text("old")
    script = f"""import os, resource, signal, terrace
program = terrace.load({str(saved)!r})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
try:
    program.save({str(path)!r})
except terrace.InputError as error:
    print(error, os.listdir({str(tmp_path)!r}), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
program.save({str(path)!r})"""
    done = run_python(script, status=-signal.SIGXFSZ)
    assert "cannot write" in done.stdout and "['m.terrace']" in done.stdout
    assert path.read_text() == "old"


def test_the_commands(source, tmp_path, capsys):
    path, data = str(tmp_path / "m.terrace"), str(tmp_path / "data.npz")
    np.savez(data, arg0=X, arg1=1, result0=X @ W.T + BIAS, result1=X[1, 1])
    assert not main(["compile", str(source), "-o", path])
    assert not main(["run", path, "--inputs", data, "--expect", data])
    assert not main(["run", path, "--inputs", data, "--expect", data, "--target", "reference"])
    assert capsys.readouterr().out.count("the results match") == 2
    assert not main(["bench", path, "--inputs", data, "--seconds", "0", "--threads", "1"])
    assert (shown := capsys.readouterr().out).startswith("load ") and "matmul" in shown

    before = Path(path).read_bytes()
    for wrong in ["--emit", "asm"], ["--entry", "missing"]:
        assert main(["compile", str(source), "-o", path, *wrong]) == 1
    assert Path(path).read_bytes() == before
    os.truncate(path, 1000)
    assert main(["run", path]) == 1 and "truncated" in capsys.readouterr().err


@pytest.mark.parametrize(("local", "arch"), [("sm_90", "sm_86"), ("sm_80", None), (None, "sm_86")])
def test_an_architecture_that_the_gpu_lacks_is_dropped(local, arch, saved, tmp_path, monkeypatch):
    keywords = {"target": "cuda", "arch": "sm_86"}
    path = rewritten(saved, tmp_path / "gpu", lambda found: found["keywords"].update(keywords))
    monkeypatch.setattr(bindings, "local_gpu", lambda: target.GPUS.get(local))
    assert Saved(file.payload(path.read_bytes(), "gpu"), "gpu").options({}).arch == arch


def test_a_first_load_needs_no_cache_and_no_compiler(saved, tmp_path):
    script = f"""import sys, terrace
assert not {{"numpy", "torch"}} & sys.modules.keys()
from terrace.backends.cpu import jit
jit.compile_objects = None
print(terrace.load({str(saved)!r}))
assert not {{"terrace.road", "terrace.dialects.linalg", "torch"}} & sys.modules.keys()"""
    assert "@main(tensor<2x96xf32>, index)" in run_python(script, TERRACE_CACHE_DIR=tmp_path).stdout


def test_a_large_file_is_checked_to_its_last_byte(saved, tmp_path):
    payload = saved.read_bytes()[64:] + bytes(17 << 20)
    (path := tmp_path / "large").write_bytes(file.header([memoryview(payload)]) + payload)
    check_layer(terrace.load(path))
    path.write_bytes(path.read_bytes()[:-1] + b"1")
    with pytest.raises(terrace.InputError, match="checksum"):
        terrace.load(path)


def test_a_file_for_a_gpu_needs_none_to_be_made(source, tmp_path, compiled):
    path = str(tmp_path / "m.terrace")
    assert not main(["compile", str(source), "--target", "cuda-sim", "--arch", "sm_86", "-o", path])
    assert not main(["run", path])
    assert [(each.target, each.arch) for each in compiled] == [("cuda-sim", "sm_86")] * 2
