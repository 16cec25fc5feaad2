"""A plain Triton matmul, which the GPU benchmark times and the simulator's tests run."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """c = a @ b, all row-major. The grid counts tiles of rows, and of columns."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    terms = tl.arange(0, DEPTH)
    left, right = a + rows * k + terms[None, :], b + terms[:, None] * n + columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, k, DEPTH):
        x = tl.load(left, (rows < m) & (terms[None, :] < k - done), 0.0)
        y = tl.load(right, (terms[:, None] < k - done) & (columns < n), 0.0)
        total = tl.dot(x, y, total)
        left, right = left + DEPTH, right + DEPTH * n
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


def ahead_of_time(element: str, tile: tuple[int, int, int], warps: int, stages: int):
    """Compile for sm_80 with no GPU, for `n` and `k` that are multiples of 16."""
    sizes = dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile, strict=True))
    types = dict.fromkeys("abc", f"*{element}") | dict.fromkeys("mnk", "i32")
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 4, 5)}
    source = ASTSource(matmul, types | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, GPUTarget("cuda", 80, 32), options)


def multiply(a, b, tile: tuple[int, int, int], warps: tuple[int, int], stages: int):
    """The product of two of PyTorch's tensors on a GPU."""
    (m, k), n = a.shape, b.shape[1]
    c, grid = a.new_empty((m, n)), (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    matmul[grid](a, b, c, m, n, k, *tile, num_warps=warps[0] * warps[1], num_stages=stages)
    return c
