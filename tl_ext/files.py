"""Writing files so that no reader sees half of one, and the cache of builds."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

_DIGEST_BYTES = hashlib.sha256().digest_size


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
    with tempfile.TemporaryDirectory(prefix=_scratch_prefix(path), dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path)


def _scratch_prefix(path: Path) -> str:
    return f".{path.name[:100]}."


def cached(kind: str, key: object, make: Callable[[Path], None], suffix: str = "") -> Path:
    """The ELF file that `make` writes to the path it gets. It is made again if its last bytes are not its digest."""
    folder = Path(os.environ.get("TL_EXT_CACHE_DIR") or user_folder("XDG_CACHE_HOME", ".cache"), kind).absolute()
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest() + suffix)
    if _is_whole(path):
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not _is_whole(path):
                for abandoned in folder.glob(_scratch_prefix(path) + "*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                with replacing(path) as draft:
                    make(draft)
                    digest = hashlib.sha256(draft.read_bytes()).digest()
                    with draft.open("ab") as file:
                        file.write(digest)
    except OSError as error:
        raise RuntimeError(f"cannot write to the cache ({error}); set TL_EXT_CACHE_DIR to another folder") from None
    return path


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]
