"""The example of batch inference, on a local cluster that loses a worker."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import terrace

distributed = pytest.importorskip("distributed", reason="the example needs `distributed`")

EXAMPLES = Path(__file__).parents[1] / "examples"
GATED = """func.func private @gate(i64) -> i64
func.func @main(%n: i64, %x: tensor<4xf32>) -> (tensor<4xf32>, i64) {
  %process = func.call @gate(%n) : (i64) -> i64
  %w = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %y = arith.mulf %x, %w : tensor<4xf32>
  return %y, %process : tensor<4xf32>, i64
}"""


def test_every_result_arrives_though_a_worker_is_killed_in_a_call(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import dask_inference

    folder = str(tmp_path)

    class Gate:
        """Notes each process that unpickles it, and holds the first call with batch 12."""

        def __reduce__(self):
            return arrive, ()

        def __call__(self, number):
            raise AssertionError("only workers call the program")

    def arrive():
        with open(f"{folder}/arrivals", "a") as log:
            print(os.getpid(), file=log)
        return gate

    def gate(number):
        if number == 12 and not os.path.islink(f"{folder}/held"):
            os.symlink(str(os.getpid()), f"{folder}/held")
            time.sleep(600)
        return os.getpid()

    program = terrace.compile(terrace.parse(GATED), threads=1, externals={"gate": Gate()})
    batches = [(n, np.full(4, n, np.float32)) for n in range(24)]
    local = {"dashboard_address": None, "host": "127.0.0.1", "local_directory": folder}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        futures = dask_inference.submit(client, program, batches)
        deadline = time.monotonic() + 300
        while not (tmp_path / "held").is_symlink():
            assert time.monotonic() < deadline and all(f.status != "error" for f in futures)
            time.sleep(0.05)
        victim = int(os.readlink(tmp_path / "held"))
        assert victim in client.run(os.getpid).values()
        os.kill(victim, signal.SIGKILL)
        results = client.gather(futures)
    assert [y.tolist() for y, _ in results] == [[n, 2 * n, 3 * n, 4 * n] for n in range(24)]
    assert results[12][1] != victim
    arrivals = [int(line) for line in (tmp_path / "arrivals").read_text().split()]
    assert len(arrivals) == len(set(arrivals)) >= 2


def test_the_script():
    command = [sys.executable, EXAMPLES / "dask_inference.py", "--batches", "5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.startswith("5 batches on"), done.stderr
