"""At each limit a program works, and past it the refusal is clear, with little memory or time.

The programs run in a child process whose memory and CPU time are capped: this file, as a script.
"""

import json
import resource
import subprocess
import sys

import numpy as np
import pytest

import terrace
from terrace import limits

MEMORY, CPU_SECONDS = 1 << 30, 40
HUGE = "tensor<1000000x1000000xf32>"


def main(body, arguments="%i: index", before=""):
    """A function that returns `%r`, an f32."""
    return f"{before}\nfunc.func @main({arguments}) -> f32 {{\n{body}\nreturn %r : f32 }}"


ONE = "%r = arith.constant 1.0 : f32"


def regions(depth):
    inner = ONE.replace("%r", f"%r{depth}")
    for level in reversed(range(1, depth)):
        inner = f"%r{level} = scf.execute_region -> f32 {{ {inner} scf.yield %r{level + 1} : f32 }}"
    return main(f"{inner}\n%r = arith.mulf %r1, %r1 : f32")


def attribute(text, before=""):
    return main(ONE.replace("1.0", f"{{x.y = {text}}} 1.0"), before=before)


def aliases(count, definition, sigil="#"):
    lines = [f"{sigil}a{n + 1} = {definition.format(f'{sigil}a{n}')}" for n in range(count)]
    return attribute(f"{sigil}a{count}", "\n".join([f"{sigil}a0 = i1", *lines]))


def affine(expression):
    return main(f"%j = affine.apply affine_map<(d) -> ({expression})>(%i)\n{ONE}")


def ranked(rank):
    type = f"tensor<{'1x' * (rank - 2)}2x3xf32>"
    return main(f"""%x = arith.constant 0.5 : f32
      %a = tensor.splat %x : {type}
      %b = arith.addf %a, %a : {type}
      %r = tensor.extract %b[{", ".join(["%i"] * rank)}] : {type}""")


def vector(shape):
    type = f"vector<{'x'.join(map(str, shape))}xf32>"
    return main(f"""%a = arith.constant dense<1.0> : {type}
      %n = arith.index_cast %i : index to i32
      %x = arith.sitofp %n : i32 to f32
      %at = vector.insert %x, %a[{", ".join(["0"] * (len(shape) - 1) + ["%i"])}] : f32 into {type}
      %r = vector.extract %at[{", ".join(["1"] * len(shape))}] : f32 from {type}""")


def splat(body, type=HUGE, before=""):
    return main(f"%k = arith.constant dense<1.0> : {type}\n{body}", before=before)


def first_of(value, type=HUGE):
    return f"%r = tensor.extract {value}[%i, %i] : {type}"


def counting(size):
    """A tensor that depends on no input, and so could be folded. Its element 0 is 1."""
    return main(f"""%t = tensor.generate {{
      ^bb0(%j: index):
        %n = arith.index_cast %j : index to i32
        %x = arith.sitofp %n : i32 to f32
        %y = math.exp %x : f32
        tensor.yield %y : f32
      }} : tensor<{size}xf32>
      %r = tensor.extract %t[%i] : tensor<{size}xf32>""")


SPARSE = "tensor<4xf32, #sparse_tensor.encoding<{map = (d0) -> (d0 : compressed)}>>"
FIRST = (
    f"func.func private @first(%k: {HUGE}, %i: index) -> f32 {{ {first_of('%k')} return %r: f32}}"
)
WORKS, NO_MEMORY = "returned 1.0", "when it ran: needs more memory than there is"
CASES = {
    "regions at the limit": (regions(limits.REGION_DEPTH), WORKS),
    "regions": (regions(limits.REGION_DEPTH + 1), "nested more than 100 deep"),
    "lists at the limit": (attribute("[" * 32 + "]" * 32), WORKS),
    "lists": (attribute("[" * 33 + "]" * 33), "at most 32 levels"),
    "types": (attribute("tuple<" * 10**5), "at most 32 levels"),
    "nesting through aliases": (aliases(1000, "{{x = {0}}}"), "at most 32 levels"),
    "doubling lists": (aliases(31, "[{0}, {0}]"), "100 times as long"),
    "doubling dictionaries": (aliases(15, "[" + "{{x = {0}}}, " * 9 + "1]"), "100 times as long"),
    "doubling types": (aliases(31, "tuple<{0}, {0}>", "!"), "100 times as long"),
    "doubling text": (aliases(99, "#gpu.pair<{0}, {0}>"), "100 times as long"),
    "operators at the limit": (affine("d" + " floordiv 2" * limits.AFFINE_OPERATORS), WORKS),
    "operators": (affine("d" + " + d" * (limits.AFFINE_OPERATORS + 1)), "over 200 operators"),
    "brackets": (affine("(" * 10**5), "nested too deeply"),
    "digits": (attribute("1" * 10**6), "at most 2000 digits"),
    "markers in a string": (attribute('"' + "{-#" * 10**5 + '"'), WORKS),
    "rank at the limit": (ranked(limits.RANK), WORKS),
    "rank": (ranked(limits.RANK + 1), "rank is over the limit of 32"),
    "a vector's row at the limit": (vector([limits.CPU_VECTOR_ELEMENTS]), WORKS),
    "a vector's row": (vector([limits.CPU_VECTOR_ELEMENTS + 1]), "at most 4096 elements"),
    "a vector": (vector([2**20, 2**20]), "limit of 65536 elements"),
    "elements": (splat(ONE, f"tensor<{2**24}x{2**24 + 1}xf32>"), f"limit of {2**48} elements"),
    "a sparse tensor": (main(ONE, f"%t: {SPARSE}"), "no sparse storage"),
    "an element of a splat": (splat(first_of("%k")), WORKS),
    "a sum of splats": (splat(f"%s = arith.addf %k, %k : {HUGE}\n{first_of('%s')}"), NO_MEMORY),
    "a splat that is passed on": (
        splat(f"%r = call @first(%k, %i) : ({HUGE}, index) -> f32", before=FIRST),
        NO_MEMORY,
    ),
    "a splat in place of a list": (
        main(f"""affine.parallel (%j) = (0) to (1) {{
          }} {{lowerBoundsGroups = dense<1> : tensor<{10**12}xi32>}}\n{ONE}"""),
        "needs a dense list",
    ),
    "folding at the limit": (counting(limits.FOLDED_ELEMENTS), WORKS),
    "folding": (counting(2**40), NO_MEMORY),
}


def outcome(text):
    try:
        program = terrace.compile(terrace.parse(text), threads=1)
    except terrace.Error as error:
        assert error.location.line, error
        return f"{type(error).__name__}: {error.message}; {error.fix}"
    try:
        return f"returned {program(np.int64(0))}"
    except terrace.ExecutionError as error:
        return f"when it ran: {error.message.partition(' op ')[2]}"


@pytest.fixture(scope="module")
def outcomes():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=900)
    found = dict(map(json.loads, done.stdout.splitlines()))
    return lambda name: found.get(name, f"exit status {done.returncode}: {done.stderr}")


@pytest.mark.parametrize("name", CASES)
def test_under_a_cap_on_memory_and_time(outcomes, name):
    assert CASES[name][1] in outcomes(name)
    assert not outcomes(name).startswith("CompilerBugError")


def test_what_the_entry_does_not_use_is_not_held_to_them():
    text = main(ONE, before=f"func.func @other(%t: {SPARSE}) {{ return }}")
    assert terrace.compile(terrace.parse(text), target="reference")(0) == 1


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    for name, (text, _) in CASES.items():
        print(json.dumps([name, outcome(text)]), flush=True)
