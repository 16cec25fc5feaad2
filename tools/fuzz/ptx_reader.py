"""The simulator's PTX parser, and its decoder of instructions. No kernel is launched."""

import re
import sys
from pathlib import Path

from tokens import Mutator

import terrace
from terrace import api
from terrace.backends.cuda import binary
from terrace.backends.cuda.simulator import Function, Memory
from terrace.backends.cuda.simulator.syntax import parse

LONGEST = 3000
SOFTMAX = """func.func @main(%x: tensor<?x70xf32>, %o: tensor<?x70xf32>) -> tensor<?x70xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x70xf32>) outs(%o : tensor<?x70xf32>)
    -> tensor<?x70xf32>
  return %y : tensor<?x70xf32>
}"""
MATMUL = """!a = tensor<256x256xf16>
!c = tensor<256x256xf32>
func.func @main(%a: !a, %b: !a, %c: !c) -> !c {
  %d = linalg.matmul ins(%a, %b : !a, !a) outs(%c : !c) -> !c
  return %d : !c
}"""
DECLARATIONS = rb""".version 8.0
.target sm_80
.address_size 64
.extern .func (.param .b32 r) vprintf (.param .b64 f, .param .b64 a);
.global .align 4 .b8 table[4] = {1, 2, 0x03, 4U};
.const .f32 one = 0f3F800000;
.extern .shared .align 16 .b8 pool[];
.visible .entry k(.param .u64 .ptr .global .align 1 p, .param .align 64 .b8 m[128])
.reqntid 32, 1, 1 .reqnctapercluster 2
{
.reg .pred %p<2>; .reg .b32 %r<4>, a; .reg .b64 %rd<3>; .reg .f16x2 h; /* a comment */
.local .align 8 .b8 depot[16];
ld.param.u64 %rd1, [p]; mov.u64 %rd2, table;
again: .pragma "nounroll";
atom.global.add.u32 %r1, [%rd1+4], 1; setp.lt.s32 %p0, %r1, -5;
@!%p0 bra again;
{ .param .b64 x; .param .b32 y; st.param.b64 [x], %rd2; call.uni (y), vprintf, (x, x); }
ret;
}
.section .debug_str { .b8 0 }
"""

mutate = Mutator(
    [rb"\.\w+(?:::\w+)*", rb"(?<=\s)[a-z]+\.[\w.:]+", rb"%[\w.]+|\[[^][]*\]|\{[^{}\n]*\}|\b\d\w*"]
)


def modules():
    ours = "terrace.backends.cuda.simulator"
    return [module for name, module in sorted(sys.modules.items()) if name.startswith(ours)]


def compiled(text, arch):
    compilation = api.prepare(terrace.parse(text), api.Options("cuda-sim", arch=arch))
    compilation.lower()
    return [kernel.ptx for kernel in binary.kernels_of(compilation.module).values()]


def seeds(examples):
    """Each kind of instruction in a kernel of its own, behind the declarations that it had."""
    texts = [*map(Path.read_text, examples), *compiled(SOFTMAX, "sm_80")]
    texts += [*compiled(MATMUL, "sm_80"), *compiled(MATMUL, "sm_90")]
    found = {}
    for text in texts:
        body = re.search(r"\.entry[^{]*\{", text).end()
        declared = re.findall(r"^\s*\.(?:reg|shared)\b.*;", text[body:], re.MULTILINE)
        head = "\n".join([text[:body], *declared])
        for entry in parse(text, "example")[0].values():
            for each in entry.instructions:
                guard = f"@{each.guard} " if each.guard else ""
                line = f"{guard}{each.opcode} {', '.join(each.operands)};"
                found.setdefault(each.opcode, f"{head}\n{line}\n}}\n".encode())
    check(DECLARATIONS)
    return mutate.learn([DECLARATIONS, *found.values()])


def check(data):
    text = data.decode(errors="replace")
    try:
        for name in parse(text, "fuzzed.ptx")[0]:
            Function(text, name, Memory())
    except terrace.Error as error:
        str(error)
        raise
