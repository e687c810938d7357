"""How the converter says no."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Refusal(Exception):
    """Input that cannot be converted. The message is one line, for the user."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for a missing key, a wrong type or whatever else goes wrong while it is interpreted."""
    try:
        yield
    except (Refusal, OSError):
        raise
    except Exception as error:
        raise Refusal(f"{path} is damaged, or has an unknown layout ({type(error).__name__}: {error})") from error


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few, for a message."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")
