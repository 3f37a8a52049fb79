"""Replacing a file at once, so that no reader sees part of it."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _inherited_mode(draft: Path, old: os.stat_result) -> int:
    """Give the draft the old file's group. If that is not allowed, its own group gets no access."""
    mode = stat.S_IMODE(old.st_mode)
    if draft.stat().st_gid != old.st_gid:
        try:
            os.chown(draft, -1, old.st_gid)
        except OSError:
            return mode & ~stat.S_IRWXG
    return mode


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """A private draft, which takes the place and the mode of the file that ``path`` leads to."""
    target = Path(os.path.realpath(path))
    old = target.stat() if target.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        error = IsADirectoryError if stat.S_ISDIR(old.st_mode) else OSError
        raise error(f"{path} is not a regular file, so a fit cannot be saved over it.")
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "fit.nc")
        draft.touch(0o600 if old else 0o666)  # A new file's mode follows the umask.
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file)
        if old:
            draft.chmod(_inherited_mode(draft, old))
        draft.replace(target)
