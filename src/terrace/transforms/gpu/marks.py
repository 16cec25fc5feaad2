"""The attributes by which the mapping to threads speaks to later passes and to the emitter.

None of them changes what the IR computes.
"""

from terrace.ir.affine import AffineMap

ALIGNED = "terrace.aligned"
"""On a transfer: each row is contiguous, at a multiple of its own bytes or of 16."""

SWIZZLE = "terrace.swizzle"
"""On an access to shared memory: neighbouring threads are so many bytes apart (128 or more), and
the buffer should be laid out so that they use different banks."""

MMA = "terrace.mma"
"""On a contraction: it is the same in all threads of a warp, which may share the work."""

STAGES = "terrace.num_stages"
"""On a loop: how many trips' tiles should be in shared memory at once."""

MATMUL_MAPS = tuple(AffineMap.selecting(3, loops) for loops in ((0, 2), (2, 1), (0, 1)))
