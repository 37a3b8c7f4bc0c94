"""The disk cache, which any number of threads and processes may share.

An entry is one compressed file, named by the hash of its key and put in place by a rename. A
damaged entry fails its checksum and is rebuilt. The cache only ever saves time: if the folder
cannot be read or written, the work is done without it.
"""

import contextlib
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from warploom.files import write_whole

LIMIT_BYTES = 1 << 30

_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_PATIENCE_SECONDS = 60  # for another builder of the same entry, who may have been suspended
_unwritable: set[Path] = set()


def _hash_source(pattern: str) -> str:
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted(root.glob(pattern)):
        with contextlib.suppress(OSError):  # an editor's dangling link, say
            digest.update(b"%b\0%b\0" % (os.fsencode(path.relative_to(root)), path.read_bytes()))
    return digest.hexdigest()


# Taken at import: after an upgrade, a process that still runs the old code must keep the old hash.
SOURCE_HASH = _hash_source("**/*.py")
TOOLCHAIN_HASH = _hash_source("runtime/toolchain.py")


def folder() -> Path:
    """Where entries are kept: `WARPLOOM_CACHE`, or else the user's cache folder."""
    if named := os.environ.get("WARPLOOM_CACHE"):
        return Path(os.path.expanduser(named))
    import platformdirs

    return platformdirs.user_cache_path("warploom")


def fetch(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. If there are none, `build` makes them, once among sharers."""
    digest = hashlib.sha256(ascii(tuple(key)).encode()).digest()
    path = folder() / f"{digest.hex()}.entry"
    if (stored := _read(path, digest)) is not None:
        return stored
    with _sole_builder(path):
        if (stored := _read(path, digest)) is not None:
            return stored
        built = build()
        _write(path, zlib.compress(digest + built, 1))
    if digest[0] < 4:  # listing the folder is slow, so only one new entry in 64 pays for it
        trim(LIMIT_BYTES)
    return built


def entries() -> dict[Path, os.stat_result]:
    """Our files in the folder, which may hold other people's too."""
    found = {}
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if _ENTRY.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    found[path] = path.stat()
    return found


def trim(limit_bytes: int) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    kept_bytes = 0
    for path, facts in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime):
        kept_bytes += facts.st_size
        if kept_bytes > limit_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def _read(path: Path, digest: bytes) -> bytes | None:
    try:
        data = zlib.decompress(path.read_bytes())
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # for `trim`
    return data[len(digest) :] if data.startswith(digest) else None


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data, durable=False)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"cannot write the kernel cache {path.parent} ({error.strerror}), so each process "
                "will compile its kernels anew. Set WARPLOOM_CACHE to a writable folder.",
                stacklevel=2,
            )


@contextlib.contextmanager
def _sole_builder(path: Path) -> Iterator[None]:
    """Keep others from repeating a build. Nothing but time is lost if that fails."""
    import filelock

    lock_path = path.with_suffix(".lock")
    lock = filelock.FileLock(lock_path)
    with contextlib.suppress(OSError, NotImplementedError):  # a timeout is an OSError
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_PATIENCE_SECONDS, poll_interval=0.02)
    try:
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                lock_path.unlink()
            lock.release()
