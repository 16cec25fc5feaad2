"""Run PyTorch's own operator samples through the back end, and compare the results with eager's.

    python tools/op_db.py results.jsonl                 # All ops. Run it again to go on.
    python tools/op_db.py results.jsonl --shard 0/4     # A quarter of them.
    python tools/op_db.py results.jsonl --again wrong   # Those that were wrong, once more.
    python tools/op_db.py results.jsonl --pick 20       # A seeded choice.

It needs the torch extra and `expecttest`. Each op appends one line to the file, and the summary
covers the whole file. The exit status is 1 if any result was wrong.
"""

import argparse
import gc
import itertools
import json
import logging
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

from terrace import api
from terrace.torch import FallbackWarning, backend

VERDICTS = {
    "wrong": "gave another result than eager, or an error",
    "refused": "terrace refused valid IR, and that part ran in PyTorch",
    "torch-mlir": "torch-mlir could not lower an op, which ran in PyTorch",
    "fallback": "an op has no lowering, and ran in PyTorch",
    "uncaptured": "TorchDynamo gave the back end no graph",
    "native": "compiled with no fallback",
    "views": "only viewed its input, so there was nothing to compile",
}
"""From the worst to the best. An op's verdict is that of its worst sample."""

UNDEFINED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?$|resize_|resize_as_")
"""Ops whose results hold whatever was in the memory."""

TOLERANCES = {
    torch.float64: {"rtol": 1e-7, "atol": 1e-7},
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 1e-2, "atol": 1e-2},
    torch.bfloat16: {"rtol": 5e-2, "atol": 5e-2},
}


def full_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def unseeded(op, *arguments, **keywords):
    """In place of the database's wrapper of random ops, which TorchDynamo does not look into."""
    return op(*arguments, **keywords)


def copied(tensor):
    """A copy with the same strides, in a copy of the whole storage."""
    if tensor.layout is not torch.strided:
        return tensor.clone()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *place)


def call(function, sample):
    """The results, and then the arguments as the call left them."""
    given = tree_map_only(torch.Tensor, copied, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = function(given[0], *given[1], **given[2])
    return tree_leaves(results), [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]


def compare(op, got, wanted, dtype):
    tolerance = TOLERANCES.get(dtype, TOLERANCES[torch.float32])
    for x, y in zip([*got[0], *got[1]], [*wanted[0], *wanted[1]], strict=True):
        if not isinstance(y, torch.Tensor | int | float | complex):
            assert x == y, f"{x} is not {y}"
        elif isinstance(y, torch.Tensor) and UNDEFINED.match(op.name):
            assert (x.shape, x.dtype) == (y.shape, y.dtype), "the types differ"
        else:
            is_exact = isinstance(y, torch.Tensor) and not (y.is_floating_point() or y.is_complex())
            torch.testing.assert_close(x, y, equal_nan=True, **({} if is_exact else tolerance))
            assert strides(x) == strides(y), f"the strides are {strides(x)}, not {strides(y)}"


def strides(x):
    """Those that can be observed."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or not x.numel():
        return None
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def judge(op, sample, dtype, dynamic):
    """A verdict and its reasons, or None if eager itself refuses the sample."""
    function = op.op
    try:
        wanted = call(function, sample)
    except Exception:
        return None
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: function(*a, **k), backend=counting, dynamic=dynamic)
    counted = mock.patch.object(api, "build", wraps=api.build)
    with counted as compiles, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            compare(op, call(compiled, sample), wanted, dtype)
        except Exception as error:
            if not graphs:
                return "uncaptured", []
            return "wrong", [f"{sample.summary()[:400]}\n{type(error).__name__}: {error}"[:1200]]
    texts = [str(each.message) for each in caught if each.category is FallbackWarning]
    reasons = [re.sub(r" at \S+:", ":", line.strip()) for text in texts for line in lines(text)]
    for verdict, sign in ("refused", "terrace (could not|refuses)"), ("torch-mlir", "torch-mlir"):
        if found := [reason for reason in reasons if re.search(sign, reason)]:
            return verdict, found
    if reasons:
        return "fallback", reasons
    return "native" if compiles.called else "views" if graphs else "uncaptured", []


def lines(warning):
    return warning.splitlines()[1:] if "compiles the rest" in warning else [warning[:300]]


def run(op, dtype, count, dynamic):
    torch.manual_seed(0)
    samples = itertools.islice(op.sample_inputs("cpu", dtype), count)
    found = [each for sample in samples if (each := judge(op, sample, dtype, dynamic))]
    reasons = dict.fromkeys(reason for _, reasons in found for reason in reasons)
    return {"op": full_name(op), "samples": [each[0] for each in found], "reasons": list(reasons)}


def verdict_of(record):
    return min(record["samples"], key=list(VERDICTS).index, default="uncaptured")


def summarize(records):
    ops = Counter(map(verdict_of, records))
    samples = Counter(verdict for record in records for verdict in record["samples"])
    print(f"\n{len(records)} ops, {samples.total()} samples")
    for verdict, meaning in reversed(VERDICTS.items()):
        shares = (f"{n[verdict]:5} ({n[verdict] / max(n.total(), 1):6.1%})" for n in (ops, samples))
        print("{} ops {} samples  {}".format(*shares, meaning))
    for verdict in ("fallback", "torch-mlir", "refused", "wrong"):
        causes = defaultdict(list)
        for record in records:
            for reason in record["reasons"] if verdict_of(record) == verdict else ():
                cause = reason.partition(": ")[2] if verdict == "fallback" else reason
                causes[cause].append(record["op"])
        print(f"\n{VERDICTS[verdict]}:" if causes else "", end="")
        for cause, names in sorted(causes.items()):
            print(f"\n- {cause}\n    {' '.join(dict.fromkeys(names))}", end="")
    print()
    return ops["wrong"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path, help="the file to append to and to summarize")
    parser.add_argument("--samples", type=int, default=3, help="how many of each op (default: 3)")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true", help="compile for dynamic shapes")
    parser.add_argument("--match", default="", help="only ops whose names match this pattern")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="only every Nth op, from I")
    parser.add_argument("--pick", type=int, metavar="N", help="only a seeded choice of N ops")
    parser.add_argument("--again", nargs="*", default=[], choices=VERDICTS, help="redo these")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    database.wrapper_set_seed = unseeded
    gc.freeze()  # Or each collection would walk the whole database.

    def read():
        text = options.results.read_text() if options.results.exists() else ""
        return {record["op"]: record for record in map(json.loads, text.splitlines())}

    dtype, (first, step) = getattr(torch, options.dtype), map(int, options.shard.split("/"))
    ops = [op for op in database.op_db if op.supports_dtype(dtype, "cpu")]
    ops = [op for op in ops if re.search(options.match, full_name(op))][first::step]
    ops = random.Random(0).sample(ops, min(options.pick, len(ops))) if options.pick else ops
    done = {name for name, record in read().items() if verdict_of(record) not in options.again}
    for op in (op for op in ops if full_name(op) not in done):
        print(full_name(op), end=" ", flush=True)
        record = run(op, dtype, options.samples, options.dynamic)
        print(verdict_of(record), flush=True)
        with options.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
    sys.exit(1 if summarize(list(read().values())) else 0)


if __name__ == "__main__":
    main()
