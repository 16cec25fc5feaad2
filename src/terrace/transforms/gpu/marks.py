"""The attributes by which the mapping to threads speaks to later passes and to the emitter.

But for REMOTE, none of them changes what the IR computes.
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

WGMMA = "terrace.wgmma"
"""On a contraction: it is the same in all threads of a warp group, and so is every vector of two
dimensions in its kernel. They may share the work."""

ASYNC = "terrace.async"
"""On such a contraction: until a `nvvm.wgmma.wait.group` has covered it, its operands' memory does
not change, and its result is only accumulated into."""

TILE = "terrace.tile"
"""On a transfer of global memory: it meets TMA's rules. A read is the same in all threads of a
block, the kernel never writes what it reads, and the next two barriers order only tiles. A write is
the same in all threads of a warp group, and the kernel's last access to those elements."""

MULTICAST = "terrace.multicast"
"""On the read of a tile: it is the same in all blocks of the cluster."""

INVARIANT = "terrace.invariant"
"""On a load: nothing in its kernel writes what it reads."""

PERSISTENT = "terrace.persistent"
"""On a loop whose step is the grid's size: the kernel does the same with fewer blocks."""

PRODUCER = "terrace.producer"
"""On a branch: one thread takes it to fill a ring, and any one thread may."""

REMOTE = "terrace.remote"
"""On an arrival: it is at the barrier of the cluster's block number `thread mod blocks`. Alone
among these attributes it is more than a promise, as `nvgpu` has no way to say it."""

WIDEST_ACCESS = 16
"""The bytes that one thread moves with one instruction."""

PANEL = 128
"""The bytes of a row of what TMA moves at once, which is also the span of its swizzle."""

MATMUL_MAPS = tuple(AffineMap.selecting(3, loops) for loops in ((0, 2), (2, 1), (0, 1)))
