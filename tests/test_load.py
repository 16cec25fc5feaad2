"""A compiled program under load: many threads, many processes, and a cache that misbehaves."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import as_tuple
from new_process import run_python

import terrace
from terrace import system
from terrace.backends.cpu import jit, server
from terrace.ir import types
from terrace.ir.collector import collector_paused
from terrace.target import host

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

# Large enough for every launch to have many tasks, and with a temporary between launches.
CHAIN = """
func.func @main(%a: tensor<200x300xf32>, %b: tensor<300x200xf32>) -> (tensor<200x300xf32>,
                                                                       tensor<300xf32>) {
  %zero = arith.constant 0.0 : f32
  %e0 = tensor.empty() : tensor<200x200xf32>
  %z0 = linalg.fill ins(%zero : f32) outs(%e0 : tensor<200x200xf32>) -> tensor<200x200xf32>
  %ab = linalg.matmul ins(%a, %b : tensor<200x300xf32>, tensor<300x200xf32>)
                      outs(%z0 : tensor<200x200xf32>) -> tensor<200x200xf32>
  %e1 = tensor.empty() : tensor<200x300xf32>
  %z1 = linalg.fill ins(%zero : f32) outs(%e1 : tensor<200x300xf32>) -> tensor<200x300xf32>
  %aba = linalg.matmul ins(%ab, %a : tensor<200x200xf32>, tensor<200x300xf32>)
                       outs(%z1 : tensor<200x300xf32>) -> tensor<200x300xf32>
  %e2 = tensor.empty() : tensor<300xf32>
  %z2 = linalg.fill ins(%zero : f32) outs(%e2 : tensor<300xf32>) -> tensor<300xf32>
  %sum = linalg.reduce { arith.addf } ins(%aba : tensor<200x300xf32>) outs(%z2 : tensor<300xf32>)
                       dimensions = [0]
  return %aba, %sum : tensor<200x300xf32>, tensor<300xf32>
}
"""

TOTAL = """
func.func @main(%x: tensor<1000003xf32>) -> tensor<f32> {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sum = linalg.reduce { arith.addf } ins(%x : tensor<1000003xf32>) outs(%zero : tensor<f32>)
                       dimensions = [0]
  return %sum : tensor<f32>
}
"""

LOOKUP = """
func.func @main(%table: tensor<10xf32>, %ids: tensor<400000xi64>) -> tensor<400000xf32> {
  %empty = tensor.empty() : tensor<400000xf32>
  %found = linalg.map ins(%ids : tensor<400000xi64>) outs(%empty : tensor<400000xf32>)
    (%id: i64, %old: f32) {
      %at = arith.index_cast %id : i64 to index
      %value = tensor.extract %table[%at] : tensor<10xf32>
      linalg.yield %value : f32
    }
  return %found : tensor<400000xf32>
}
"""


def inputs(seed):
    random = np.random.default_rng(seed)
    return random.standard_normal((200, 300), "f4"), random.standard_normal((300, 200), "f4")


def check_chain(program, seed):
    a, b = inputs(seed)
    want = a.astype("f8") @ b @ a
    product, sums = program(a, b)
    np.testing.assert_allclose(product, want, atol=1e-5 * np.abs(want).max())
    np.testing.assert_allclose(sums, want.sum(0), atol=1e-5 * np.abs(want.sum(0)).max())


@pytest.fixture(scope="module")
def chain():
    return terrace.compile(terrace.parse(CHAIN), threads=3)


def test_eight_threads_share_a_program(chain):
    def caller(seed):
        arguments = inputs(seed)
        return [chain(*arguments) for _ in range(15)]

    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(caller, range(8)))
    for seed, results in enumerate(runs):
        check_chain(chain, seed)
        alone = chain(*inputs(seed))
        assert all(all(map(np.array_equal, result, alone)) for result in results)


def test_threads_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path))

    def compile_and_check(seed):
        check_chain(terrace.compile(terrace.parse(CHAIN)), seed)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compile_and_check, range(4)))


def test_one_callers_fault_is_not_anothers():
    program = terrace.compile(terrace.parse(LOOKUP), threads=3)
    table = np.arange(10, dtype="f4")

    def caller(number):
        ids = np.full(400000, number)
        ids[number * 50000] = 10 if number % 2 else number
        for _ in range(10):
            if number % 2:
                with pytest.raises(terrace.Error, match=r"<string>:7:"):
                    program(table, ids)
            else:
                assert (program(table, ids) == number).all()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(caller, range(8)))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(CHAIN, inputs(0)), (TOTAL, [np.random.default_rng(0).standard_normal(1000003, "f4")])],
    ids=["chain", "total"],
)
def test_thread_count_changes_no_bit(text, arguments):
    def result_bytes(threads):
        results = terrace.compile(terrace.parse(text), threads=threads)(*arguments)
        return [x.tobytes() for x in as_tuple(results)]

    assert result_bytes(1) == result_bytes(2) == result_bytes(7) == result_bytes(40)


def forked(function, count=1):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=function, args=(n,), daemon=True) for n in range(count)]
    for process in children:
        process.start()
    return children


def statuses(children):
    for process in children:
        process.join(120)
    return [process.exitcode for process in children]


def test_forked_children_run_and_compile_while_the_parent_is_busy(chain):
    def child(seed):
        assert all(map(np.array_equal, chain(*inputs(seed)), wanted[seed]))
        total = terrace.compile(terrace.parse(TOTAL.replace("0.0", f"{seed}.0")))
        assert total(np.ones(1000003, "f4")) == 1000003 + seed

    def keep_busy():
        while not stop.is_set():
            chain(*arguments)

    arguments, wanted, stop = inputs(0), [chain(*inputs(n)) for n in range(3)], threading.Event()
    busy = threading.Thread(target=keep_busy)
    busy.start()
    children = forked(child, 3)
    stop.set()
    busy.join()
    assert statuses(children) == [0, 0, 0]


def test_a_child_forked_during_a_compile_collects_its_garbage():
    def compile_slowly():
        with collector_paused():
            began.set()
            forked_off.wait()

    began, forked_off = threading.Event(), threading.Event()
    (compiler := threading.Thread(target=compile_slowly)).start()
    began.wait()
    children = forked(lambda _: sys.exit(not gc.isenabled()))
    forked_off.set()
    compiler.join()
    assert statuses(children) == [0]


def run_elsewhere(cache, processes=1, prelude=""):
    """Compile and check a program in new processes, all at once."""
    script = f"""{prelude}
import numpy as np, terrace
assert terrace.compile(terrace.parse({TOTAL!r}))(np.ones(1000003, "f4")) == 1000003
"""

    def run(_):
        assert run_python(script, "-B", TERRACE_CACHE_DIR=cache).stderr == ""

    with ThreadPoolExecutor(processes) as threads:
        list(threads.map(run, range(processes)))


def entries(cache):
    return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}


def test_processes_share_a_cache_and_repair_it(tmp_path):
    run_elsewhere(tmp_path, processes=3)
    good = entries(tmp_path)
    assert good
    assert not any("partial" in path.name for path in good)
    for number, (path, data) in enumerate(good.items()):
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 0xFF]) + data[middle + 1 :]
        path.write_bytes([flipped, data[:middle], b""][number % 3])
    damaged = entries(tmp_path)
    run_elsewhere(tmp_path)
    assert all(path.read_bytes() != data for path, data in damaged.items())


def test_full_disk_only_costs_speed(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    run_elsewhere(tmp_path, prelude=no_room)
    assert entries(tmp_path) == {}


def test_unwritable_cache_only_costs_speed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike permissions, this stops root too.
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    check_chain(terrace.compile(terrace.parse(CHAIN)), 0)


SQUARE = """func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
  %y = arith.mulf %x, %x : tensor<5xf32>
  return %y : tensor<5xf32>
}"""


@pytest.fixture
def square(tmp_path, monkeypatch, chain):
    """Compiles a file with an empty cache, and checks it. `chain` has imported the compiler."""
    monkeypatch.setenv("TERRACE_CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "square.mlir").write_text(SQUARE)

    def run(_=None):
        assert terrace.compile(path)(np.arange(5, dtype="f4")).tolist() == [0, 1, 4, 9, 16]

    return run


def test_eight_processes_fill_one_cache(square, tmp_path, monkeypatch):
    together = multiprocessing.get_context("fork").Barrier(8)
    assert statuses(forked(lambda _: square(together.wait(120)), 8)) == [0] * 8
    assert not any("partial" in path.name for path in entries(tmp_path / "cache"))
    monkeypatch.setattr(server, "answer", None)
    square()


@pytest.mark.parametrize("finished", [0, 2])
def test_a_process_killed_while_it_writes_the_cache_harms_nobody(square, tmp_path, finished):
    def child(_):
        def replace(partial, path):
            if next(count) == finished:
                os.truncate(partial, 200)
                os.kill(os.getpid(), signal.SIGKILL)
            os.rename(partial, path)

        count, os.replace = iter(range(9)), replace
        square()

    assert statuses(forked(child)) == [-signal.SIGKILL]
    assert sum("partial" in path.name for path in entries(tmp_path / "cache")) == 1
    square()


@pytest.mark.slow
def test_ctrl_c_at_any_time_leaves_a_working_compiler():
    """The first compile is mostly imports, and each attempt gets a little further."""
    script = f"""
import gc, itertools, sys, numpy as np, terrace

def interrupt(frame, event, _):
    if event == "call" and "terrace" in frame.f_code.co_filename and next(calls) > allowed:
        raise KeyboardInterrupt

for interrupted in range(1000):
    calls, allowed = itertools.count(), int(1.3**interrupted)
    try:
        sys.setprofile(interrupt)
        program = terrace.compile(terrace.parse({SQUARE!r}))
        sys.setprofile(None)
        break
    except (KeyboardInterrupt, RuntimeError) as error:  # Python 3.11 wraps one in __set_name__.
        assert KeyboardInterrupt in (type(error), type(error.__cause__)), error
assert interrupted > 20 and gc.isenabled() and (program(np.full(5, 3, "f4")) == 9).all()
"""
    run_python(script)


def test_ctrl_c_stops_llvm(monkeypatch):
    def ask(self, request):
        self.process.send_signal(signal.SIGSTOP)  # It would never answer.
        asked.append(self)
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        return real(self, request)

    asked, real = [], server.Server.ask
    monkeypatch.setattr(server.Server, "ask", ask)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        jit.compile_object("define void @f() { ret void }", host())
    signal.signal(signal.SIGINT, before)
    assert [each.process.returncode for each in asked] == [-signal.SIGKILL]


def test_the_default_number_of_threads_follows_the_affinity(chain):
    def child(_):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        program, before = terrace.compile(terrace.parse(TOTAL)), len(os.listdir("/proc/self/task"))
        program(np.ones(1000003, "f4"))
        assert (system.usable_cores(), len(os.listdir("/proc/self/task"))) == (1, before)

    assert statuses(forked(child)) == [0]


def test_the_types_of_forgotten_programs_are_freed():
    first = weakref.ref(types.RankedTensorType((987654321,), types.F32))
    kept = types.RankedTensorType((987654322,), types.F32)
    for size in range(3000):
        types.RankedTensorType((size, 987654321), types.F32)
    assert first() is None
    assert types.RankedTensorType((987654322,), element=types.F32) is kept


def test_llvm_leaves_when_nobody_would_read_its_answer():
    helper = server.start()
    assert helper.is_ready()
    helper.process.stdin.write(b"\x80")  # Half a request: it now waits for the rest for ever.
    helper.process.stdin.flush()
    helper.process.stdout.close()
    assert helper.process.wait(120) == 0
    helper.close()
