"""Seeded random programs, and the judges that compare ways of running them: see docs/testing.md.

| Generator     | Its programs                                                  |
| ------------- | ------------------------------------------------------------- |
| `models`      | compute what models do, to try the whole road                 |
| `kernels`     | loop over buffers, views and vectors, as people write by hand |
| `loops`       | load and then compute, to try software pipelining             |
| `aliasing`    | tempt a bufferizer to share a buffer wrongly                  |
| `allocations` | pass buffers through control flow, to try the frees and arena |

The judges are `compiled` (with `guards`), `stages`, `pipelined` and `upstream`.
`hunt` runs ranges of seeds.
"""
