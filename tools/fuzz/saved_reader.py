"""The loader of saved programs, on both sides of its checksum. No native code is linked or run.

An input is a whole file, or else the three texts of one (its description, IR and source places),
from which a file with the right checksum is built.
"""

import contextlib
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from mlir_reader import mutate as mlir
from tokens import Mutator

import terrace
from terrace import loading
from terrace.backends.cpu import stored
from terrace.backends.saved import blocks, contents, file

LONGEST = 40000
WEIGHTS = np.arange(96, dtype="f4").tobytes().hex()
PROGRAM = f"""memref.global "private" @count : memref<2xi64> = dense<[1, 2]>
func.func @main(%x: tensor<2x4xf32>, %y: tensor<2x24xf32>, %i: index) -> (tensor<2x24xf32>, i64) {{
  %w = arith.constant dense<"0x{WEIGHTS}"> : tensor<4x24xf32>
  %z = linalg.matmul ins(%x, %w : tensor<2x4xf32>, tensor<4x24xf32>)
    outs(%y : tensor<2x24xf32>) -> tensor<2x24xf32>
  %count = memref.get_global @count : memref<2xi64>
  %n = memref.load %count[%i] : memref<2xi64>
  return %z, %n : tensor<2x24xf32>, i64
}}"""


def example():
    with tempfile.TemporaryDirectory() as folder:
        terrace.compile(terrace.parse(PROGRAM), donate=[1]).save(path := Path(folder, "a.terrace"))
        return path.read_bytes()


EXAMPLE = example()
READER = blocks.Reader(file.payload(EXAMPLE, "example"))
BLOCKS = EXAMPLE[72 + int.from_bytes(EXAMPLE[64:72], "little") :]
SEPARATOR = b"\n\0"

mutate = Mutator([rb'(?<=[:,[])(?:\[[^][]*\]|\{[^{}]*\}|"[^"]*"|\w+)', *mlir.phrases[:1]])


def modules():
    ours = ("terrace.backends.saved", "terrace.backends.cpu.stored", "terrace.reuse")
    ours += ("terrace.loading", "terrace.compilation", "terrace.signature")
    return [module for name, module in sorted(sys.modules.items()) if name.startswith(ours)]


def seeds(examples):
    texts = [READER.block(READER.description[key]).tobytes() for key in ("ir", "places")]
    described = json.dumps({**READER.description, "ir": "IR", "places": "PLACES"}, separators=",:")
    parts = SEPARATOR.join([described.encode(), *texts])
    check(parts)
    values = b'[null,true,1.5,-1,1e999,NaN,"","\\ud800","\\u0000",[],{},[[0,0]],"cuda","sm_80"]'
    mutate.learn([parts, values, values.replace(b",", b",[")])
    return [parts, EXAMPLE, *(path.read_bytes() for path in examples)]


def padded(data, start=0):
    return data + b" " * (-(start + len(data)) % 64)


def assembled(parts):
    description, *texts = parts.split(SEPARATOR)
    memory = BLOCKS
    for name, text in zip([b'"IR"', b'"PLACES"'], texts, strict=False):
        description = description.replace(name, b"[%d,%d]" % (len(memory), len(text)))
        memory += padded(text)
    return len(description := padded(description, 8)).to_bytes(8, "little") + description + memory


def load(data):
    found = loading.recall(data, "fuzzed.terrace", {"target": "reference"})
    return found if isinstance(found, terrace.Program) else found.finish()


def check(data):
    if data[:4] == EXAMPLE[:4]:
        with contextlib.suppress(terrace.InputError):
            load(data)
    payload = data[64:] if data[:4] == EXAMPLE[:4] else assembled(data)
    whole = file.header([memoryview(payload)]) + payload
    at = zlib.crc32(data) % len(whole)
    for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]:
        with contextlib.suppress(terrace.InputError):
            load(damaged)
            raise AssertionError(f"damage at byte {at} goes unnoticed")
    with contextlib.suppress(terrace.InputError, terrace.ParseError, terrace.InvalidIRError):
        str(load(whole).signature)
    with contents.reading("fuzzed.terrace"):
        native = stored.restore(blocks.Reader(memoryview(payload)), "fuzzed.mlir", ())
    for fault in native.image.faults:
        str(terrace.ExecutionError(*fault))
