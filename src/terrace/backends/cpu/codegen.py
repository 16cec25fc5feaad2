"""LLVM IR as text to optimized machine code, through llvmlite.

The IR arrives vectorized and register-tiled, so only LLVM's function simplification runs
(inlining of `alwaysinline`, SROA, instcombine, GVN, LICM, full unrolling of tiny loops). No
vectorizer or partial unroller second-guesses the tiles, or spends time on them.

Run as a script, this file is the process behind `server`. It imports nothing of terrace, so
that such a process starts quickly.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import resource
import select
import signal
import sys
import threading
from collections.abc import Generator
from typing import Any, NamedTuple

llvm: Any = importlib.import_module("llvmlite.binding")  # It has no type annotations.

LOCK = threading.RLock()
"""Held around every use of LLVM, so that a forked child never inherits LLVM's own lock taken."""

os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

GREETING = b"terrace\n"
_IDLE_SECONDS = 30

Request = tuple[str, str, tuple[str, ...]]
"""The name of a function below, the IR, and the machine as a plain tuple."""


class Machine(NamedTuple):
    """The part of a `CpuTarget` that decides the instructions."""

    triple: str
    cpu: str
    features: str


def object_code(ir: str, machine: Machine) -> bytes:
    """A position-independent ELF object. Invalid IR raises RuntimeError."""
    with _module(ir, machine) as module:
        return target_machine(machine).emit_object(module)


def assembly(ir: str, machine: Machine) -> str:
    with _module(ir, machine) as module:
        return target_machine(machine).emit_assembly(module)


def optimized_ir(ir: str, machine: Machine) -> str:
    with _module(ir, machine) as module:
        return str(module)


@functools.cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def target_machine(machine: Machine) -> Any:
    initialize()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def _module(ir: str, machine: Machine) -> Generator[Any]:
    # A context of its own, or LLVM would keep every type and constant until the process ends.
    with LOCK, llvm.create_context() as context:
        target = target_machine(machine)
        # The layout must be known while parsing, since it gives the default alignments.
        header = f'target datalayout = "{target.target_data}" target triple = "{machine.triple}" '
        with llvm.parse_assembly(header + ir, context) as module:
            module.verify()
            _simplify(module, target)
            yield module


def _simplify(module: Any, target: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        with (
            llvm.create_pass_builder(target, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_always_inliner_pass()
            passes.add_global_dead_code_eliminate_pass()
            passes.run(module, builder)
        for function in module.functions:
            if not function.is_declaration:
                # A builder keeps callbacks into its last run, so each run needs a new one.
                with (
                    llvm.create_pass_builder(target, options) as builder,
                    builder.getFunctionPassManager() as passes,
                ):
                    passes.run(function, builder)


def answer(request: Request) -> Any:
    name, ir, machine = request
    return globals()[name](ir, Machine(*machine))


def _leave_with_client() -> None:
    """Even in the middle of a compile, whose result nobody would read."""
    watch = select.poll()
    watch.register(sys.stdout, select.POLLERR)
    watch.poll()
    os._exit(0)


def _serve() -> None:
    """Say that we are ready, then answer each pickled request, until none comes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # No core file in the user's folder.
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    threading.Thread(target=_leave_with_client, daemon=True).start()
    answers.write(GREETING)
    answers.flush()
    while select.select([requests], [], [], _IDLE_SECONDS)[0]:
        try:
            found = answer(pickle.load(requests))
        except EOFError:
            return
        except (RuntimeError, MemoryError) as error:
            found = error
        pickle.dump(found, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
