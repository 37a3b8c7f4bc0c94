"""Writing a file so that readers, and a crash, see either the old content or all of the new."""

import os
import secrets
import shutil
from pathlib import Path

from warploom.errors import Error


def write_whole(path: str | os.PathLike[str], content: str | bytes, durable: bool = True) -> None:
    """Write beside `path`, then rename. Text is UTF-8. Raises `OSError`.

    A link is followed, and a file keeps its permissions. If `durable`, the content reaches the
    disk before the rename. A pipe or a device has nothing to lose, so it is written directly.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `write_whole` could not write, before the work that is to fill it."""
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        why = "it is a folder"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        why = "it is read-only"
    elif os.path.exists(path) and not os.path.isfile(path):
        return
    elif not os.path.isdir(folder):
        why = f"there is no folder {folder if os.path.islink(path) else os.path.dirname(path)}"
    elif not os.access(folder, os.W_OK | os.X_OK):
        why = f"the folder {folder} is read-only"
    else:
        return
    raise Error(f"cannot write {os.fspath(path)}: {why}.")
