"""The smallest LLVM module, and a way to call what is compiled from one."""

import ctypes

from terrace.backends.cpu import runtime


def constant(number):
    return f"define i32 @f() {{ ret i32 {number} }}"


def call(objects, imports=None):
    library = runtime.load(objects, ["f"], imports)
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("f"))()
