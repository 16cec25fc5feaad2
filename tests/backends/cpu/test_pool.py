import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from new_process import run_python

from terrace import target
from terrace.backends.cpu import jit, runtime

# `count` adds 1 to each task's first word, notes its thread, and fails with its third word.
# `sum` adds up the lengths of its ranges.
TASKS = f"""{runtime.LAUNCH_DECLARATION}
declare i64 @pthread_self()
define i32 @launch(ptr %task, ptr %arguments, i64 %tasks, i64 %scratch, i32 %threads) {{
  %status = call i32 @terrace_launch(ptr %task, ptr %arguments, i64 %tasks, i64 %scratch,
                                     i32 %threads)
  ret i32 %status
}}
define i32 @count(ptr %rows, i64 %begin, i64 %end, ptr %scratch) {{
entry:
  %thread = call i64 @pthread_self()
  br label %loop
loop:
  %i = phi i64 [%begin, %entry], [%next, %loop]
  %row = getelementptr [3 x i64], ptr %rows, i64 %i
  %thread_at = getelementptr i64, ptr %row, i64 1
  %status_at = getelementptr i64, ptr %row, i64 2
  atomicrmw add ptr %row, i64 1 monotonic
  store i64 %thread, ptr %thread_at
  %status = load i32, ptr %status_at
  %next = add i64 %i, 1
  %fine = icmp eq i32 %status, 0
  %more = icmp ult i64 %next, %end
  %again = and i1 %fine, %more
  br i1 %again, label %loop, label %done
done:
  ret i32 %status
}}
define i32 @sum(ptr %total, i64 %begin, i64 %end, ptr %scratch) {{
  %length = sub i64 %end, %begin
  atomicrmw add ptr %total, i64 %length monotonic
  ret i32 0
}}"""

POINTER, I64, I32 = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32
Task = ctypes.CFUNCTYPE(I32, POINTER, I64, I64, POINTER)


class Pool:
    def __init__(self):
        objects = jit.compile_objects([TASKS], target.host())
        self.library = runtime.load(objects, ["launch", "count", "sum"])
        signature = ctypes.CFUNCTYPE(I32, POINTER, POINTER, I64, I64, I32)
        self.launch = signature(self.library.address("launch"))

    def count(self, tasks, threads, faults=(), scratch=0):
        rows = np.zeros((tasks, 3), np.int64)
        for task, site in faults:
            rows[task, 2] = site
        task = self.library.address("count")
        return self.launch(task, rows.ctypes.data, tasks, scratch, threads), rows

    def meet(self, threads, scratch=0):
        """Run tasks that wait for each other, so that each needs a thread. Returns scratches."""
        barrier, scratches = threading.Barrier(threads, timeout=30), []

        def task(_, begin, end, memory):
            ctypes.memset(memory, begin, scratch)
            barrier.wait()
            if ctypes.string_at(memory, scratch) == bytes([begin]) * scratch:
                scratches.append(memory)
            return 0

        self.launch(Task(task), None, threads, scratch, threads)
        return scratches


@pytest.fixture(scope="module")
def pool():
    return Pool()


def test_every_task_runs_once_on_no_more_threads_than_asked(pool):
    random = np.random.default_rng(0)
    for _ in range(3000):
        tasks, threads = int(2 ** random.uniform(0, 11)) - 1, int(random.integers(0, 10))
        status, rows = pool.count(tasks, threads)
        assert status == 0
        assert (rows[:, 0] == 1).all()
        assert len(set(rows[:, 1])) <= max(threads, 1)


@pytest.mark.parametrize("tasks", [-3, (1 << 23) - 1, 1 << 23, (1 << 24) + 1, (1 << 62) + 12345])
def test_any_number_of_tasks(pool, tasks):
    total = I64()
    assert pool.launch(pool.library.address("sum"), ctypes.byref(total), tasks, 0, 3) == 0
    assert total.value == max(tasks, 0)


@pytest.mark.parametrize("scratch", [1, 1000, 1 << 20])
def test_sleeping_workers_wake_and_have_their_own_scratch(pool, scratch):
    time.sleep(0.02)
    scratches = pool.meet(7, scratch)
    assert len(set(scratches)) == 7
    assert all(address % 64 == 0 for address in scratches)


def test_a_stuck_thread_loses_the_rest_of_its_share(pool):
    finished, rest_done, in_time = [], threading.Event(), []

    def task(_, begin, end, scratch):
        if begin == 0:
            in_time.append(rest_done.wait(30))
        finished.extend(range(begin, end))
        if len(finished) == 7:
            rest_done.set()
        return 0

    pool.launch(Task(task), None, 8, 0, 2)
    assert in_time == [True]


def test_the_lowest_failing_task_reports_and_the_pool_recovers(pool):
    random = np.random.default_rng(1)
    for _ in range(500):
        failing = np.sort(random.choice(3000, 4, replace=False))
        sites = random.integers(1, 1 << 31, 4)
        status, rows = pool.count(3000, 4, zip(failing, sites, strict=True))
        assert status == sites[0]
        assert (rows[: failing[0], 0] == 1).all()
        assert pool.count(10, 4)[0] == 0


@pytest.mark.parametrize("threads", [1, 4])
def test_impossible_scratch_is_a_status(pool, threads):
    assert pool.count(8, threads, scratch=1 << 62)[0] == runtime.OUT_OF_MEMORY
    assert pool.count(8, threads, scratch=64)[0] == 0


@pytest.mark.parametrize("inner", [64, 1 << 20])
def test_a_launch_inside_a_task_leaves_that_task_its_scratch(pool, inner):
    def spoil(_, begin, end, memory):
        ctypes.memset(memory, 2, inner)
        return 0

    def task(_, begin, end, memory):
        ctypes.memset(memory, 1, 64)
        pool.launch(Task(spoil), None, 1, inner, 1)
        return int(ctypes.string_at(memory, 64) != bytes([1]) * 64)

    assert pool.launch(Task(task), None, 1, 64, 1) == 0


def test_callers_share_the_pool(pool):
    def caller(site):
        for _ in range(100):
            status, rows = pool.count(5000, 3, [(4999, site)])
            assert status == site
            assert (rows[:, 0] == 1).all()

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(caller, range(8)))


def test_idle_workers_sleep(pool):
    workers = set()
    barrier = threading.Barrier(3, timeout=30)

    def task(*_):
        workers.add(threading.get_native_id())
        barrier.wait()
        return 0

    pool.launch(Task(task), None, 3, 0, 3)
    workers.remove(threading.get_native_id())
    stats = [Path(f"/proc/self/task/{worker}/stat") for worker in workers]
    for _ in range(3000):
        if (states := [stat.read_text().rsplit(")")[-1].split()[0] for stat in stats]) == ["S"] * 2:
            break
        time.sleep(0.01)
    assert states == ["S"] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_a_launch_gets_workers_of_its_own(pool):
    entered, forked = threading.Event(), threading.Event()
    task = Task(lambda *_: entered.set() or int(not forked.wait(30)))
    other = threading.Thread(target=pool.launch, args=(task, None, 2, 0, 2))
    other.start()
    entered.wait()
    if (child := os.fork()) == 0:
        try:
            os._exit(len(pool.meet(3)))
        finally:
            os._exit(100)
    forked.set()
    other.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_process_exits_cleanly_while_launches_run():
    script = f"""
import runpy, threading
pool = runpy.run_path({__file__!r})["Pool"]()
task, launch = pool.library.address("sum"), pool.launch
import ctypes
total = ctypes.c_int64()
def forever():
    while True:
        launch(task, ctypes.byref(total), 1000, 0, 4)
threading.Thread(target=forever, daemon=True).start()
pool.count(100, 4)
"""
    assert run_python(script, PYTHONPATH=Path(__file__).parents[2]).stderr == ""
