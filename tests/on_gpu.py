"""Compiles IR for a GPU, and compares the simulator's results with the interpreter's."""

import re

import numpy as np
import pytest
from arrays import assert_same_bits, assert_same_outcomes

import terrace
from terrace import api
from terrace.backends.cuda import ptxas
from terrace.backends.cuda.binary import kernels_of
from terrace.backends.cuda.runtime.device import Simulated
from terrace.target import Tuning

needs_ptxas = pytest.mark.skipif(not ptxas.find(), reason="needs ptxas, from the cuda extra")


def lowered(text, tuning=None, observers=(), **options):
    compilation = api.prepare(terrace.parse(text, "test.mlir"), api.Options("cuda-sim", **options))
    compilation.context.tuning = tuning or Tuning()
    compilation.lower(observers)
    return compilation


def ptx_of(compilation):
    return [kernel.ptx for kernel in kernels_of(compilation.module).values()]


def spoil_ptx(monkeypatch, pattern, replacement):
    """From now on the simulator runs each kernel with this change, which must apply."""
    launch = Simulated.launch

    def spoiled(device, given):
        ptx, count = re.subn(pattern, replacement, given.kernel.ptx)
        assert count
        launch(device, given._replace(kernel=given.kernel._replace(ptx=ptx)))

    monkeypatch.setattr(Simulated, "launch", spoiled)


def agree(text, *calls, same=assert_same_bits, **options):
    """Each call leaves the same results and arguments on both. Returns the kernels' PTX."""
    compilation = lowered(text, **options)
    kernels = ptx_of(compilation)
    assert kernels, "nothing ran on the device"
    reference = terrace.compile(terrace.parse(text), target="reference")
    assert_same_outcomes(compilation.link(), reference, calls, same)
    return kernels


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def launched(signature, body, threads=1, buffers=""):
    """A program that is one launch of one block, in which %t is the thread's number."""
    return f"""
    func.func @main({signature}) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %threads = arith.constant {threads} : index
      gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
          threads(%t, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) {buffers} {{
        {body}
        gpu.terminator
      }}
      return
    }}"""
