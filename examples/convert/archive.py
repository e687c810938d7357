"""The members of a zip archive that PyTorch wrote, each checked against its CRC when it is first read."""

import io
import struct
import zipfile
import zlib
from array import array
from functools import partial

from .errors import require
from .regions import Checked, Part, Region, checksums

MAGIC = b"PK\3\4"
LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field, which precede the data


def is_archive(region: Region) -> bool:
    return region.read(0, min(len(MAGIC), region.size)) == MAGIC


class Stream(io.RawIOBase):
    """A region as a file, for zipfile."""

    def __init__(self, region: Region) -> None:
        self.region, self.position = region, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = min(max((0, self.position, self.region.size)[whence] + offset, 0), self.region.size)
        return self.position

    def read(self, size: int = -1) -> bytes:
        at = self.position
        return bytes(self.region.read(at, self.seek(self.region.size if size < 0 else at + size) - at))


def sums_if_sound(data: Region, name: str, expected: int) -> array:
    """A CRC vouches only for a whole member. The checksums of the same bytes then vouch for any part, in any order."""
    crc, sums = 0, array("Q")
    for piece in data.pieces():
        crc = zlib.crc32(piece, crc)
        sums.extend(checksums(piece))
    require(crc == expected, f"{data.path} is damaged: the CRC of {name!r} is wrong")
    return sums


class Archive:
    """Names are relative to the archive's one folder."""

    def __init__(self, region: Region) -> None:
        require(is_archive(region), f"{region.path} is not in the format that torch.save has used since PyTorch 1.6")
        with zipfile.ZipFile(Stream(region)) as directory:
            self.records = {record.filename.partition("/")[2]: record for record in directory.infolist()}
        self.region = region
        self.opened: dict[str, Region] = {}
        # After set_crc32_options(False), PyTorch writes a CRC of zero for every member.
        self.has_crcs = any(record.CRC for record in self.records.values())

    def member(self, name: str) -> Region:
        """The same object each time, so that one which many tensors view is checked once."""
        if name not in self.opened:
            record = self.records[name]
            stored = record.compress_type == zipfile.ZIP_STORED
            require(stored, f"{self.region.path} is damaged, or was compressed after torch.save wrote it")
            header = Part(self.region, record.header_offset, LOCAL_HEADER.size)
            start = header.start + header.size + sum(LOCAL_HEADER.unpack(header.read(0, header.size)))
            data = Part(self.region, start, record.file_size)
            sums = partial(sums_if_sound, data, name, record.CRC)
            self.opened[name] = Checked(data, name, sums) if self.has_crcs else data
        return self.opened[name]

    def read(self, name: str) -> bytes:
        return b"".join(self.member(name).pieces())
