"""The errors that anygpu raises on purpose."""

import contextlib
from collections.abc import Callable, Iterator


class Error(Exception):
    """The base of every error raised on purpose. Its message is one line that names the cause."""


class Unsupported(Error):
    """The node is valid, but has no kernel for these types, shapes or attributes."""


class TooLarge(Error):
    """A tensor is beyond one of the limits. The CPU is not asked to try it."""


@contextlib.contextmanager
def reported_as(failure: Callable[[], str]) -> Iterator[None]:
    """The last net under code that reads a model: no check foresees every way in which one can be malformed."""
    try:
        yield
    except (Error, Warning):
        raise
    except MemoryError:
        raise Error(f"{failure()}: the host is out of memory") from None
    except Exception as error:
        cause = error.__cause__ or error
        raise Error(f"{failure()} ({type(cause).__name__}: {' '.join(str(cause).split())[:300]})") from error
