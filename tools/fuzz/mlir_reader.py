"""The MLIR parser, the verifier and the printer. What is accepted must print, and read back."""

import contextlib
import re
import sys
from pathlib import Path

from tokens import Mutator

from terrace import Error
from terrace.ir import syntax

LONGEST = 6000
EXAMPLES = Path(__file__).parents[2] / "tests/dialects/examples"
ATTRIBUTES = rb"""!t = tuple<i1, complex<f32>, (index) -> vector<[4]x2xbf16>>
#l = loc("a.py":1:2)
#s = affine_set<(d0)[s0] : (d0 * 2 - s0 >= 0, d0 mod 3 == 0)>
#m = affine_map<(d0, d1) -> (d0 floordiv 4, -d1 ceildiv 2)>
"a.b"() <{p = [#s, !t, @x::@"y\0A", array<i32: 1, -2>, {k = unit}]}> ({
^bb0(%x: memref<2x?xf16, strided<[?, 1], offset: 3>, 1>, %y: memref<4x4xi8, #m>):
  "a.c"(%x)[^bb1] : (memref<2x?xf16, strided<[?, 1], offset: 3>, 1>) -> () loc(fused[#l, #l])
^bb1:
  %r:2 = "a.d"() {a = dense<[[1.0, 0x7FC00000]]> : tensor<1x2xf32>, b = #x.y<"z", (1)>,
    c = dense<"0x0102"> : tensor<2xi7>, d = dense<(1.0, 2.0)> : tensor<3xcomplex<f64>>,
    e = dense_resource<w> : tensor<2xi16>, f = sparse<[[0]], [1]> : tensor<4xi32>,
    g = distinct[0]<1.5 : f8E5M2>, h = dense<> : tensor<0x3xi1>} : () -> (tensor<*xf32>, none)
}) : () -> ()
{-# dialect_resources: { builtin: { w: "0x0200000001000200" } } #-}
"""

mutate = Mutator(
    [
        rb"(?:tensor|memref|vector)<[^<>]*(?:<[^<>]*>[^<>]*)?>",
        rb"(?:tensor|memref|vector)<[^<>]*(?:<[^<>]*>[^<>]*)?>|\b(?:[if]\d+|index)\b",
        rb"affine_map<[^<>]*->[^<>]*>",
        rb"\[[^][]*\]",
        rb"(?:array|dense|#[\w.]+)<[^<>]*>",
        rb"\w+ = [^,{}\n]+",
    ]
)


def modules():
    ours = ("terrace.ir.syntax", "terrace.ir.verifier", "terrace.ir.codecs", "terrace.dialects")
    return [module for name, module in sorted(sys.modules.items()) if name.startswith(ours)]


def alone(op):
    """A function that holds only a copy of `op`, and takes what that uses as arguments."""
    used = list(dict.fromkeys([*op.operands, *op.captures()]))
    shell = f"func.func @f({', '.join(f'%a{i}: {v.type}' for i, v in enumerate(used))}) {{return}}"
    module = syntax.parse_text(shell, allow_unregistered=True)
    body = module.body.entry.first.body.entry
    body.insert(op.clone(dict(zip(used, body.arguments, strict=True))), body.first)
    return module


def seeds(examples):
    """Each example, and each kind of op in it alone: a mutation of a small text breaks less."""
    found, seen = [ATTRIBUTES], set()
    for path in [*sorted(EXAMPLES.glob("*.mlir")), *examples]:
        for text in path.read_bytes().split(b"// -----"):
            with contextlib.suppress(Error):
                module = syntax.parse_bytes(text, path.name, allow_unregistered=True)
                ops = {op.name: op for op in module.walk() if op.name not in seen}
                seen.update(ops)
                for each in [module, *map(alone, ops.values())] if ops else ():
                    found += (syntax.op_text(each, generic=g).encode() for g in (False, True))
    return mutate.learn([seed for seed in found if len(seed) <= LONGEST])


def check(data):
    try:
        module = syntax.parse_bytes(data, "fuzzed.mlir", allow_unregistered=True)
    except Error as error:
        str(error)
        raise
    generic = syntax.op_text(module, generic=True)
    for text in generic, syntax.op_text(module):
        try:
            again = syntax.op_text(syntax.parse_text(text, allow_unregistered=True), generic=True)
        except Error as error:
            fail(
                f"what was printed is refused:\n{error}", re.sub(r"[^a-z]", "", error.message)[:12]
            )
        if again != generic:
            pairs = zip(generic.splitlines(), [*again.splitlines(), ""], strict=False)
            before, after = next((x, y) for x, y in pairs if x != y)
            fail(f"printing changes the IR:\n{before}\n{after}", re.findall(r'"\w+\.\w+"', before))


def fail(message, kind):
    fault = AssertionError(message)
    fault.kind = kind
    raise fault from None
