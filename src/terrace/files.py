"""Reading a file, and writing one so that a failure or a kill leaves what was there before."""

import mmap
import os
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from terrace.errors import InputError


def read_mapped(path: str | os.PathLike[str], fix: str) -> bytes | mmap.mmap:
    """A file's bytes, mapped into memory unless it has no size, as a pipe has none."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return file.read()
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror}", fix=fix) from None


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
