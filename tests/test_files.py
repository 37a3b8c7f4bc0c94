"""The one way in which files are written."""

import os

import pytest

from warploom.errors import Error
from warploom.files import check_writable, write_whole


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_whole(tmp_path / "out", "old")
    monkeypatch.setattr(os, "fsync", full_disk)

    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "out", "new")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")

    write_whole(tmp_path / "link", b"new")

    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "private").read_bytes() == b"new"
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_and_not_replaced():
    reading, writing = os.pipe()
    with open(reading, "rb") as received, open(writing, "wb") as sent:
        check_writable(f"/dev/fd/{writing}")
        write_whole(f"/dev/fd/{writing}", "text")
        sent.close()
        assert received.read() == b"text"


@pytest.mark.parametrize(("name", "cause"), [(".", "it is a folder"), ("a/b", "is no folder")])
def test_a_bad_path_is_refused_beforehand(tmp_path, name, cause):
    check_writable(tmp_path / "new")
    with pytest.raises(Error, match=cause):
        check_writable(tmp_path / name)
    assert not list(tmp_path.iterdir())
