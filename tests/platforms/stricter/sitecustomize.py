"""Two refusals of Windows that Wine lacks."""

import errno
import os
from pathlib import Path

_rename = os.rename
_ACCESS_DENIED, _PRIVILEGE_NOT_HELD = 5, 1314


def rename(source, destination):
    """A folder in which a file is open cannot be renamed."""
    for file in filter(Path.is_file, Path(source).rglob("*")):
        try:
            _rename(file, file)
        except PermissionError:
            raise PermissionError(errno.EACCES, "Access is denied", str(source), _ACCESS_DENIED) from None
    _rename(source, destination)


def symlink(source, *_, **__):
    """An ordinary user may make no link. Wine reports success, and makes none."""
    raise OSError(errno.EINVAL, "A required privilege is not held by the client", str(source), _PRIVILEGE_NOT_HELD)


os.rename, os.symlink = rename, symlink
