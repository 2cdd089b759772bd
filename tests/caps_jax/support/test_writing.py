"""A file is replaced whole, or not at all."""

import errno
import os
import stat

import pytest

from caps_jax.support import writing


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_file_and_nothing_else(failure, tmp_path):
    (path := tmp_path / "a.csv").write_text("old")
    with pytest.raises(type(failure)), writing.replacing(path, "utf-8") as file:
        file.write("new")
        raise failure
    assert [(x, x.read_text()) for x in tmp_path.iterdir()] == [(path, "old")]


def test_a_link_a_mode_and_a_pipe_stay_what_they_are(tmp_path):
    target, link, pipe = (tmp_path / name for name in ("x" * 255, "link", "pipe"))
    target.touch(0o600)
    link.symlink_to(target)
    writing.write_text(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        writing.write_text(pipe, "through")
        assert reader.read() == "through"


def test_a_disk_that_fails_late_replaces_none_of_several_files(tmp_path, monkeypatch):
    paths, synced = [tmp_path / "a", tmp_path / "b"], []

    def fsync(descriptor):
        synced.append(descriptor)
        if len(synced) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match=r"device: '.*b'$"):
        writing.write_together(dict.fromkeys(paths, b"new"))
    assert not any(tmp_path.iterdir())
