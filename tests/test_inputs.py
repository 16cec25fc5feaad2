"""Files and arrays as users have them, and names that would be code if they were not kept text."""

import numpy as np
import pytest

import terrace
from terrace.cli.main import main

TEXT = """// Doubles a matrix. Größe: 2 × 3, 行列.
func.func @"größe"(%x: tensor<2x3xf32>) -> tensor<2x3xf32> { // "a quote, {-# and ü
  %two = arith.constant dense<[[2.0, 2.0, 2.0], // The first row.
                               [2.0, 2.0, 2.0]]> : tensor<2x3xf32>
  %w = arith.constant dense_resource<"wört"> : tensor<f32>
  %y = arith.mulf %x, %two : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
{-# dialect_resources: { builtin: { "wört": "0x040000000000803F" } } #-}
"""  # noqa: RUF001
X = np.arange(6, dtype="f4").reshape(2, 3)
SPELLINGS = {
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + TEXT,
    "tabs": TEXT.replace(" ", "\t"),
    "no final newline": TEXT.rstrip(),
    "a final comment": TEXT + "// é",
}


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "Fortran": np.asfortranarray(X),
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "byte-swapped": X.astype(">f4"),
    "unaligned and read-only": unaligned(X),
    "all at once": unaligned(X.T.astype(">f4", order="C")).T,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_is_the_same_program(spelling, tmp_path):
    (path := tmp_path / "modèle №1.mlir").write_bytes(SPELLINGS[spelling].encode())
    assert str(terrace.parse(path.read_bytes())) == str(terrace.parse(TEXT))
    np.testing.assert_array_equal(terrace.compile(path, target="reference")(X), 2 * X)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_error_has_the_same_place_whatever_ends_the_lines(end):
    with pytest.raises(terrace.ParseError) as caught:
        terrace.parse(TEXT.replace("%x, %two", "%x, %zwölf").replace("\n", end))
    assert str(caught.value).startswith("<string>:6:26: error: expected")
    assert "ASCII" in caught.value.fix


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_any_layout_of_an_array_gives_the_same_result(target):
    program = terrace.compile(terrace.parse(TEXT), target=target)
    for name, array in LAYOUTS.items():
        np.testing.assert_array_equal(program(array), 2 * X, name, strict=True)


@pytest.mark.parametrize("layout", ["Fortran", "byte-swapped"])
def test_any_layout_in_an_npz_file_does_too(layout, tmp_path):
    (source := tmp_path / "m.mlir").write_text(TEXT, encoding="utf-8")
    array = LAYOUTS[layout]
    np.savez_compressed(data := tmp_path / "x.npz", arg0=array, result0=(2 * X).astype(array.dtype))
    assert main(["run", str(source), "--inputs", str(data), "--expect", str(data)]) == 0


def test_a_pickle_in_an_npz_file_is_never_opened(tmp_path, capsys):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (source := tmp_path / "m.mlir").write_text(TEXT, encoding="utf-8")
    np.savez(data := tmp_path / "x.npz", arg0=np.array([Toucher()]))
    assert main(["run", str(source), "--inputs", str(data), "--target", "reference"]) == 1
    assert "not an .npz file of numbers" in capsys.readouterr().err
    assert not (tmp_path / "touched").exists()


NAME = '../a"b\n}\ndefine void @evil() { ret void } .entry evil() {} ; */ %s {0} \\ é\0'
QUOTED = '"' + "".join(f"\\{byte:02X}" for byte in NAME.encode()) + '"'
NAMED = f"""
memref.global "private" constant @{QUOTED[:-1]}g" : memref<2xf32> = dense<[1.0, 2.0]>
func.func private @{QUOTED[:-1]}f"(%x: f32, %i: index) -> f32 {{
  %g = memref.get_global @{QUOTED[:-1]}g" : memref<2xf32>
  %y = memref.load %g[%i] : memref<2xf32>
  %fits = arith.cmpf olt, %x, %y : f32
  cf.assert %fits, {QUOTED}
  return %y : f32
}}
func.func @{QUOTED}(%m: memref<2xf32>) {{
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  gpu.launch blocks(%b, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%t, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {{
    %x = memref.load %m[%b] : memref<2xf32>
    %y = func.call @{QUOTED[:-1]}f"(%x, %b) : (f32, index) -> f32
    memref.store %y, %m[%b] : memref<2xf32> loc({QUOTED})
    gpu.terminator
  }}
  return
}}"""


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_symbols_name_stays_text(target, tmp_path):
    (source := tmp_path / 'a"b\n.mlir').write_text(NAMED)
    program = terrace.compile(source, target=target, entry=NAME)
    program(data := np.zeros(2, "f4"))
    assert data.tolist() == [1, 2]
    with pytest.raises(terrace.ExecutionError) as caught:
        program(data)
    assert NAME in caught.value.message
    folder = tmp_path / "out"
    assert main(["compile", str(source), f"--target={target}", f"--output={folder}"]) == 0
    [written] = folder.iterdir()
    assert sorted(tmp_path.iterdir()) == [source, folder]
    assert written.stem.isidentifier() and written.stem.isascii()
    assert "evil()" not in written.read_text(encoding="ascii")


@pytest.mark.parametrize(
    "line",
    [
        "run bad.mlir -o old.npz",
        "run faulty.mlir -o old.npz",
        "run faulty.mlir --inputs old.npz -o old.npz",
        "compile bad.mlir -o old.terrace",
        "compile unsupported.mlir -o old.terrace",
        "compile faulty.mlir --emit llvm -o old.npz",
        "explain unsupported.mlir --html old.html",
    ],
)
def test_a_command_that_fails_leaves_the_old_output(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "bad.mlir": "func.func @main(",
        "faulty.mlir": 'func.func @main() { %no = arith.constant false cf.assert %no, "" return }',
        "unsupported.mlir": "func.func @main(%x: f128) { return }",
        **dict.fromkeys(["old.npz", "old.terrace", "old.html"], "precious"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(line.split()) == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_results_that_do_not_match_leave_it_too(tmp_path):
    (source := tmp_path / "m.mlir").write_text(TEXT, encoding="utf-8")
    np.savez(data := tmp_path / "x.npz", arg0=X, result0=X)
    before = data.read_bytes()
    flags = [f"--{flag}={data}" for flag in ("inputs", "expect", "output")]
    assert main(["run", str(source), "--target", "reference", *flags]) == 1
    assert data.read_bytes() == before
