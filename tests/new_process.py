"""Runs Python in a new process, for what depends on imports, signals or the way a process ends."""

import os
import subprocess
import sys


def run_python(script, *flags, status=0, **variables):
    """The process must end with `status`. `variables` are added to its environment."""
    done = subprocess.run(
        [sys.executable, *flags, "-c", script],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    return done
