"""The winners of `terrace.tune`, in the cache.

A record belongs to a program's ops and types, to the options that change its kernels, and to a
model of GPU. Weights do not count. Like every entry, it lapses when terrace changes.
"""

import json
from dataclasses import asdict

from terrace.backends import cache
from terrace.errors import Remark, UnsupportedError
from terrace.ir import Operation
from terrace.ir.attributes import Elements
from terrace.ir.pipeline import Context
from terrace.target import Tuning

FORMAT = 1


def key_of(module: Operation, context: Context) -> str:
    """Requires a GPU, and a module that no pass has changed."""
    from terrace.backends.cuda.runtime.bindings import Driver

    ops = [
        f"{op.name} {[str(each.type) for each in (*op.operands, *op.values)]}"
        f" {[str(each) for each in op.properties.values() if not isinstance(each, Elements)]}"
        for op in module.walk()
    ]
    options = context.gpu, context.entry, context.strict, context.tf32
    return cache.key("tuning", Driver().name, repr(options), *ops)


def keep(key: str, tuning: Tuning, milliseconds: float) -> None:
    record = {"format": FORMAT, "tuning": asdict(tuning), "milliseconds": milliseconds}
    cache.default().put(key, json.dumps(record).encode())


def recall(module: Operation, context: Context) -> None:
    """Give the context the program's winner on this machine's GPU, if there is one."""
    try:
        entry = cache.default().get(key_of(module, context))
    except UnsupportedError:  # Without a GPU, code can still be emitted.
        return
    if entry is None or (record := json.loads(entry)).get("format") != FORMAT:
        return
    choices = record["tuning"]
    sizes = {name: tuple(choices[name]) for name in ("tile", "warps") if choices[name]}
    context.tuning = Tuning(**choices | sizes)
    message = f"the contractions take what won when this program was tuned: {words(context.tuning)}"
    context.remarks.append(Remark("tuning", module.location, message, data=record))


def words(tuning: Tuning) -> str:
    parts = [tuning.kernel, tuning.tile and "x".join(map(str, tuning.tile))]
    parts.append(tuning.warps and "{}x{} warps".format(*tuning.warps))
    parts.append(f"{tuning.stages} stages" if tuning.stages else None)
    return ", ".join(filter(None, parts)) or "the compiler's own choice"
