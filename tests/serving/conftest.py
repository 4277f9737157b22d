import contextlib
import functools

import pytest

from support import servers


@pytest.fixture(scope="session")
def served():
    """One server for each folder and flags, which calls its model "tiny"."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda folder, *flags: stack.enter_context(
                servers.serving(folder, "--name", "tiny", "--threads", 2, *flags)
            )
        )


@pytest.fixture
def server(served, chat):
    return served(chat.folder)
