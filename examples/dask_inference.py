"""Batch inference on a Dask cluster, which needs `pip install distributed`.

    python examples/dask_inference.py                                # On this machine.
    python examples/dask_inference.py --scheduler tcp://HOST:8786    # On a cluster.
    python examples/dask_inference.py model.terrace                  # Your own model.

Each worker needs terrace, but not the model's file. Dask spreads the batches, and runs again those
that a lost worker had. Every task calls the program on one thread, and Dask runs as many tasks as
a worker has threads, so the cores are full and never oversubscribed.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import terrace


class Model(WorkerPlugin):
    """The scheduler sends a plugin to each worker once, also to one that joins or restarts later.

    Unpickling it there loads the program, and compiles it again if that processor is different.
    """

    def __init__(self, program):
        self.program = program


def predict(name, batch):
    return get_worker().plugins[name].program(*batch)


def submit(client, program, batches):
    """A future of the results for each batch, which is a tuple of arguments."""
    name = f"model-{os.urandom(8).hex()}"
    client.register_plugin(Model(program), name=name)
    return client.map(predict, [name] * len(batches), batches, pure=False)


def made_up_batch(program, rng):
    """A stand-in for your data: zeros and ones, with 8 for each size that is left open."""
    return tuple(
        rng.integers(0, 2, [8 if size < 0 else size for size in p.shape]).astype(p.dtype)
        for p in program.signature.parameters
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", nargs="?", type=Path, default=Path(__file__).with_name("shapes.mlir"))
    add("--scheduler", metavar="ADDRESS", help="default: a local cluster with a worker a core")
    add("--batches", type=int, default=64)
    args = parser.parse_args()

    program, rng = terrace.compile(args.model, threads=1), np.random.default_rng(0)
    batches = [made_up_batch(program, rng) for _ in range(args.batches)]
    cluster = args.scheduler or LocalCluster(threads_per_worker=1, dashboard_address=None)
    with Client(cluster) as client:
        results = client.gather(submit(client, program, batches))
        workers = len(client.nthreads())
    if not args.scheduler:
        cluster.close()
    print(f"{len(results)} batches on {workers} workers")


if __name__ == "__main__":
    main()
