"""Programs for the tests of the page, and the way to write one and read its data back."""

import base64
import gzip
import json
import re

from terrace.cli.main import main

LAYERS = """func.func @main(%x: tensor<64x64xf32>, %i: index)
    -> (tensor<64x64xf32>, tensor<64x64xf32>) {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<64x64xf32>
  %z = linalg.fill ins(%zero : f32) outs(%e : tensor<64x64xf32>) -> tensor<64x64xf32>
  %first = linalg.matmul ins(%x, %x : tensor<64x64xf32>, tensor<64x64xf32>)
                         outs(%z : tensor<64x64xf32>) -> tensor<64x64xf32>
  %a = linalg.abs ins(%first : tensor<64x64xf32>) outs(%e : tensor<64x64xf32>) -> tensor<64x64xf32>
  %second = linalg.matmul ins(%a, %a : tensor<64x64xf32>, tensor<64x64xf32>)
                          outs(%z : tensor<64x64xf32>) -> tensor<64x64xf32>
  %b = linalg.abs ins(%second : tensor<64x64xf32>) outs(%e : tensor<64x64xf32>) -> tensor<64x64xf32>
  %unused = arith.addi %i, %i : index
  %u = tensor.insert %zero into %x[%i, %i] : tensor<64x64xf32>
  return %b, %u : tensor<64x64xf32>, tensor<64x64xf32>
}
"""
FIRST, FIRST_ABS, SECOND, SECOND_ABS, UNUSED, INSERT = 6, 8, 9, 11, 12, 13

MARKUP = "</script><img src=x onerror=alert(1)><!-- ${x} &amp;"
MARKUP_FILE = "<b id=bold>&lt;$data\"'<script>.mlir"
WITH_MARKUP = f"""func.func @"{MARKUP}"(%x: tensor<64xf32>, %i: index, %v: f32)
    -> (tensor<64xf32>, tensor<64xf32>) {{
  %u = tensor.insert %v into %x[%i] : tensor<64xf32> loc("{MARKUP}":1:2)
  %e = tensor.empty() : tensor<64xf32> // {MARKUP}
  %a = linalg.abs ins(%x : tensor<64xf32>) outs(%e : tensor<64xf32>) -> tensor<64xf32>
  return %u, %a : tensor<64xf32>, tensor<64xf32>
}}
"""


def written(folder, text, *flags, name="program.mlir"):
    (source := folder / name).write_bytes(text.encode())
    assert main(["explain", str(source), "--html", str(folder / "page.html"), *flags]) == 0
    return folder / "page.html"


def data_of(page):
    (packed,) = re.findall(r'<script id="data"[^>]*>([^<]*)</script>', page.read_text())
    return json.loads(gzip.decompress(base64.b64decode(packed, validate=True)))
