"""Ranges of a file's bytes. They are read with plain reads, since mapped pages would count as resident."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

from xxhash import xxh3_64_intdigest

from .errors import require

CHECKED_BYTES = 65536


def checksums(data: memoryview) -> list[int]:
    return [xxh3_64_intdigest(data[at : at + CHECKED_BYTES]) for at in range(0, len(data), CHECKED_BYTES)]


class Region(ABC):
    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size

    @abstractmethod
    def read(self, at: int, count: int) -> memoryview:
        """The range must lie inside."""

    def pieces(self) -> Iterator[memoryview]:
        """All of it. Each piece begins where a checked range does."""
        step = 16 * CHECKED_BYTES
        return (self.read(at, min(step, self.size - at)) for at in range(0, self.size, step))


class File(Region):
    def __init__(self, path: Path) -> None:
        super().__init__(path, path.stat().st_size)

    def read(self, at: int, count: int) -> memoryview:
        with self.path.open("rb") as file:
            file.seek(at)
            require(file.readinto(data := bytearray(count)) == count, f"{self.path} is truncated")
        return memoryview(data)


class Part(Region):
    def __init__(self, whole: Region, start: int, size: int) -> None:
        require(
            0 <= start <= start + size <= whole.size, f"{whole.path} is damaged or truncated: its data does not fit"
        )
        super().__init__(whole.path, size)
        self.whole, self.start = whole, start

    def read(self, at: int, count: int) -> memoryview:
        return self.whole.read(self.start + at, count)


class Checked(Region):
    """Returns no byte unverified. `sums` are the `checksums` of the whole, or a way to get them when first needed."""

    def __init__(self, unchecked: Region, name: str, sums: array | Callable[[], array]) -> None:
        super().__init__(unchecked.path, unchecked.size)
        self.unchecked, self.name, self.sums = unchecked, name, sums

    def read(self, at: int, count: int) -> memoryview:
        if callable(self.sums):
            self.sums = self.sums()
        first, last = at // CHECKED_BYTES, -(-(at + count) // CHECKED_BYTES)
        expected, begin = self.sums[first:last].tolist(), first * CHECKED_BYTES
        data = self.unchecked.read(begin, min(last * CHECKED_BYTES, self.size) - begin)
        require(checksums(data) == expected, f"{self.path} is damaged: a checksum is wrong in {self.name!r}")
        return data[at - begin :][:count]
