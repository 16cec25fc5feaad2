"""Writing a file so that a failure, or a killed process, leaves what was there before."""

import os
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from terrace.errors import InputError


def require_writable(path: Path) -> None:
    """Fail now, and not after the work whose results go there."""
    if os.path.isdir(path):
        raise InputError(f"cannot write {path}: it is a folder", fix="name a file")
    if not os.path.isdir(path.parent):
        raise InputError(f"cannot write {path}: there is no folder {path.parent}", fix="create it")


@contextmanager
def replacing(path: Path) -> Generator[BinaryIO]:
    """A draft beside `path`, which takes its place only once all of it is on the disk."""
    real = Path(os.path.realpath(path))
    draft = real.parent / f".terrace-{os.urandom(8).hex()}.tmp"
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
            with path.open("wb") as stream:
                yield stream
            return
        with draft.open("xb") as stream:
            if real.exists():
                draft.chmod(real.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(real)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}", fix="choose another place"
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()
