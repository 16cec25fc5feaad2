"""Both commands as processes: their streams, their locale and Ctrl-C."""

import os
import signal
import subprocess
import sys

import pytest

from terrace.cli import opt
from terrace.cli.main import main

PRINTS = 'func.func @main() { vector.print str "größe\\n" return }'.encode()
REFERENCE = ["run", "-", "--target", "reference"]


def line(entry, *arguments, before=""):
    start = f"import sys; from terrace.cli.start import {entry}\n{before}\nsys.exit({entry}())"
    return [sys.executable, "-u", "-c", start, *arguments]


def hearing_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(line, stdout=subprocess.PIPE, **environment):
    done = subprocess.run(
        line,
        input=PRINTS,
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
        preexec_fn=hearing_ctrl_c,
        timeout=60,
    )
    return done.returncode, done.stdout, done.stderr


def test_output_is_utf8_in_any_locale():
    shown = run(line("terrace", *REFERENCE), PYTHONIOENCODING="ascii")
    assert shown == (0, "größe\n".encode(), b"")


def test_a_reader_that_has_left_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run(line("terrace", *REFERENCE), pipe) == (141, None, b"")


def test_a_full_disk():
    with open("/dev/full", "wb") as full:
        assert run(line("opt"), full) == (1, None, b"error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(
    ("command", "arguments", "status"), [(main, REFERENCE, 1), (opt.main, [], 0)]
)
def test_closed_streams_act_as_the_null_device(monkeypatch, command, arguments, status):
    with monkeypatch.context() as patch:
        for name in "stdin", "stdout", "stderr":
            patch.setattr(sys, name, None)
        found = command(arguments)
        for stream in sys.stdin, sys.stdout, sys.stderr:
            stream.close()
    assert found == status


@pytest.mark.parametrize("entry", ["terrace", "opt"])
def test_ctrl_c_during_an_import_is_quiet_even_if_it_comes_out_as_another_error(entry):
    before = """if True:
      import signal
      class Finder:
        def find_spec(*_):
          try:
            signal.raise_signal(signal.SIGINT)
          except KeyboardInterrupt:
            pass
          raise ImportError
      sys.meta_path.insert(0, Finder)"""
    assert run(line(entry, "--version", before=before)) == (130, b"", b"")


def test_ctrl_c_ends_endless_native_code(tmp_path):
    (tmp_path / "spin.mlir").write_text("""func.func @main() {
      vector.print str "started\\n"
      cf.br ^spin
    ^spin:
      cf.br ^spin
    }""")
    with subprocess.Popen(
        line("terrace", "run", tmp_path / "spin.mlir"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=hearing_ctrl_c,
    ) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (-signal.SIGINT, b"")
        finally:
            process.kill()
