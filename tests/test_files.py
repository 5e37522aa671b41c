"""Replacing a file, beside killed and concurrent writers."""

import errno
import fcntl
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tl_ext.files import replacing


def write(path, content=b"whole"):
    with replacing(path) as draft:
        draft.write_bytes(content)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_writer_in_a_folder_removes_what_a_killed_one_left(tmp_path):
    def die():
        with replacing(tmp_path / "first") as draft:
            draft.write_bytes(b"ha")
            os.kill(os.getpid(), signal.SIGKILL)

    (process := multiprocessing.get_context("fork").Process(target=die)).start()
    process.join(60)
    assert len(names(tmp_path)) == 1
    write(tmp_path / "lock")
    assert names(tmp_path) == ["lock"]


def test_concurrent_writers_leave_each_other_alone(tmp_path):
    with replacing(tmp_path / "w") as slow:
        slow.write_bytes(b"slow")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write, [tmp_path / "w"] * 200))
    assert names(tmp_path) == ["w"]
    assert (tmp_path / "w").read_bytes() == b"slow"


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with replacing(tmp_path / "a") as draft:
        draft.write_bytes(b"a")
        write(tmp_path / "b")
    assert names(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(
    ("draft", "is_old", "is_kept"), [(b"", True, False), (b"", False, True), (b"a user's copy", True, True)]
)
def test_an_earlier_releases_folder_goes_once_it_is_plainly_abandoned(tmp_path, draft, is_old, is_kept):
    (folder := tmp_path / ".w[1].previous").mkdir(0o700)
    (folder / "w[1]").write_bytes(draft)
    (folder / ".tmpA1b2C3").write_bytes(b"ha")
    for each in (*folder.iterdir(), folder) if is_old else ():
        os.utime(each, (0, 0))
    write(tmp_path / "w[1]")
    assert folder.exists() == is_kept
