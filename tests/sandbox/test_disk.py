"""Counting a sandbox's files, which decides whose fault a full disk is."""

import contextlib
import os
import tempfile

from tapdeck.sandbox.warden.status import files_of


def test_a_descriptor_that_closes_during_the_count_hides_no_other(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/1").symlink_to(f"/proc/{os.getpid()}")
    with contextlib.ExitStack() as stack:
        root = os.open(tmp_path, os.O_RDONLY)
        stack.callback(os.close, root)
        opened = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        first, closing, last = sorted(opened, key=lambda file: file.fileno())
        counted = files_of(root)
        assert any(os.path.samestat(file, os.fstat(first.fileno())) for file in counted)
        closing.close()
        assert any(os.path.samestat(file, os.fstat(last.fileno())) for file in counted)
