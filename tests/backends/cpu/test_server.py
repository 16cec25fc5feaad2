"""The processes that run LLVM: when they start, and what happens if they fail."""

import sys
import threading

import pytest
from llvm_objects import call, constant

import terrace
from terrace import system, target
from terrace.backends.cpu import ahead, batch, codegen, jit, server, support
from terrace.errors import UnsupportedError

HOST = target.host()
MACHINE = codegen.Machine(HOST.triple, HOST.cpu, HOST.features)


def test_helper_processes_make_the_same_code(monkeypatch):
    modules = [constant(number) for number in range(6)]
    want = {index: codegen.object_code(ir, MACHINE) for index, ir in enumerate(modules)}
    helper, helped = server.start(), threading.Event()
    ask = helper.ask
    monkeypatch.setattr(helper, "ask", lambda request: [ask(request), helped.set()][0])
    monkeypatch.setattr(server, "take", lambda: helper)
    monkeypatch.setattr(server, "spares", lambda: 2)
    monkeypatch.setattr(server, "answer", lambda asked: helped.wait(60) and codegen.answer(asked))
    assert dict(batch.compile_all(modules, MACHINE, cores=2)) == want
    assert helper in server._spare or helper.process.returncode is not None


def test_a_helper_works_while_later_modules_are_written_and_ends_if_that_fails(monkeypatch):
    def modules():
        yield from map(constant, [1, 2])
        assert helped.wait(60)
        raise UnsupportedError("no such op")

    helper, helped = server.start(), threading.Event()
    monkeypatch.setattr(helper, "ask", lambda request: helped.set() or b"code")
    monkeypatch.setattr(server, "take", lambda: helper)
    monkeypatch.setattr(server, "spares", lambda: 2)
    threads = threading.active_count()
    with pytest.raises(UnsupportedError):
        list(batch.compile_all(modules(), MACHINE, cores=2))
    assert helper.process.returncode is not None and threading.active_count() <= threads


def test_warming_up_replaces_dead_servers_and_keeps_live_ones():
    server.dismiss()
    server.warm_up(2)
    dead, live = server._spare
    dead.process.kill()
    dead.process.wait()
    server.warm_up(2)
    assert server.spares() == 2 and live in server._spare and dead not in server._spare


def test_the_runtime_is_compiled_while_a_program_is_lowered(monkeypatch):
    monkeypatch.setattr(support, "KNOWN", {})
    monkeypatch.setattr(system, "usable_cores", lambda: 2)
    with ahead.preparing_for(terrace.parse("module {}")):
        pass
    assert len(support.KNOWN) == 2


@pytest.mark.parametrize("python", ["broken-python", "no-such-python", None])
def test_llvm_runs_here_if_no_server_starts(monkeypatch, tmp_path, python):
    server.dismiss()
    (tmp_path / "broken-python").symlink_to("/bin/false")
    monkeypatch.setattr(sys, "executable", python and str(tmp_path / python))
    monkeypatch.setattr(batch, "SECONDS_PER_MODULE", 1)
    objects = dict(batch.compile_all([constant(5), constant(6)], MACHINE, cores=3))
    assert [call([objects[0]]), call([objects[1]])] == [5, 6]


def test_an_application_that_embeds_python_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/true")
    assert server.start() is None


def test_a_path_object_in_sys_path_is_ignored_as_imports_ignore_it(monkeypatch, tmp_path):
    server.dismiss()
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert call([jit.compile_object(constant(8), HOST)]) == 8
    assert server.spares() == 1


def test_a_fatal_error_in_llvm_is_an_exception():
    foreign = "define void @f() { call void @llvm.nvvm.membar.gl() ret void }"
    with pytest.raises(RuntimeError, match=r"LLVM crashed .*Cannot select"):
        jit.compile_object(foreign, HOST)
    assert call([jit.compile_object(constant(7), HOST)]) == 7


def test_the_server_is_kept_and_replaced_when_it_dies():
    server.dismiss()
    jit.compile_object(constant(1), HOST)
    [kept] = server._spare
    jit.compile_object(constant(2), HOST)
    assert list(server._spare) == [kept]
    kept.process.kill()
    assert call([jit.compile_object(constant(3), HOST)]) == 3


def test_helpers_start_only_for_much_work_and_spare_cores():
    assert batch.helpers_for(["small"] * 3, cores=8) == 0
    assert batch.helpers_for(["x" * 10**6] * 9, cores=1) == 0
    assert batch.helpers_for(["x" * 10**6] * 9, cores=4) == 3
    assert batch.helpers_for(["small"] * 3, cores=8, started=2) == 1
