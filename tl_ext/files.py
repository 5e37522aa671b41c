"""Writing files so that no reader sees half of one, and the cache of builds."""

import errno
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_DIGEST_BYTES = hashlib.sha256().digest_size
_SCRATCH = ".tl-ext-scratch-"
_NO_ROOM = {errno.ENOSPC: "the disk is full", errno.EDQUOT: "the disk is full, as far as your quota goes"}
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
_DAY = 24 * 3600


def user_folder(variable: str, default: str) -> Path:
    """Ours, in one of the XDG folders."""
    return Path(os.environ.get(variable) or Path.home() / default, "tl-ext")


def require_replaceable(path: Path) -> None:
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a folder, a pipe or a device")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, alone in a folder. If the block ends well, it takes the place of `path` in one step."""
    require_replaceable(path)
    path = path.resolve()
    _sweep(path)
    try:
        with _scratch(path.parent) as folder:
            (draft := folder / "draft" / path.name).parent.mkdir()
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            if path.is_file():
                shutil.copymode(path, draft)
            draft.replace(path)
    except Exception as error:
        for number, cause in _NO_ROOM.items():  # Libraries and compilers pass on only the system's words.
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                raise OSError(number, f"cannot write {path}: {cause} ({os.strerror(number)})") from error
        raise


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder that is locked while its writer lives. A sweep may take one before it is locked."""
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):
                continue
            except OSError as error:
                if error.errno not in _NO_LOCKS:  # Where nobody can lock it, nobody sweeps it.
                    raise
            yield folder
            return


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Through a file in it, since NFS locks a folder only on one host."""
    with (folder / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(lock.fileno()), (folder / "lock").stat()):
            raise FileNotFoundError(f"{folder} was swept")
        yield


def _sweep(path: Path) -> None:
    """Removes what killed writers left in its folder."""
    for folder in path.parent.glob(_SCRATCH + "*"):
        with suppress(OSError), _locked(folder):
            shutil.rmtree(folder)
    for folder in path.parent.glob(f".{glob.escape(path.name[:100])}.{'[a-z0-9_]' * 8}"):
        with suppress(OSError):
            if _is_abandoned(folder):
                shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    """An earlier tl-ext took no lock, and a user may name a folder as it did. So this one is old, and of no worth."""
    files = list(folder.iterdir())
    return (
        folder.stat().st_mode & 0o777 == 0o700
        and all(each.stat().st_mtime < time.time() - _DAY for each in (folder, *files))
        and all(file.is_file() and (file.match(".tmp??????") or not file.stat().st_size) for file in files)
    )


def cache_folder() -> Path:
    return Path(os.environ.get("TL_EXT_CACHE_DIR") or user_folder("XDG_CACHE_HOME", ".cache")).absolute()


def cached(kind: str, key: object, make: Callable[[Path], None], suffix: str = "") -> Path:
    """The ELF file that `make` writes to the path it gets. It is made again if its last bytes are not its digest."""
    folder = cache_folder() / kind
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest() + suffix)
    if _is_whole(path):
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not _is_whole(path):
                with replacing(path) as draft:
                    make(draft)
                    digest = hashlib.sha256(draft.read_bytes()).digest()
                    with draft.open("ab") as file:
                        file.write(digest)
    except OSError as error:
        remedy = "set TL_EXT_CACHE_DIR to another folder, or fill this one with `tl-ext warmup`"
        raise RuntimeError(f"the cache lacks a build, and cannot take it ({error}); {remedy}") from None
    return path


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
