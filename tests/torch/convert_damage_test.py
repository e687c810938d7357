"""No byte that changed on a disk gets into a result."""

import os
import pickle
import struct
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from convert_runs import adamw
from convert_support import Converting, assert_same, flip, names_of, read_field, regions
from torch import nn


def place_of(path: Path, data: torch.Tensor) -> int:
    return path.read_bytes().index(data.detach().numpy().tobytes())


class Damage(Converting):
    def test_a_flipped_bit_in_any_member_that_is_used_is_refused(self) -> None:
        source = self.saved(self.named_run())
        data = source.read_bytes()
        with zipfile.ZipFile(source) as archive:
            used = [r for r in archive.infolist() if r.filename.split("/")[1] in ("data", "data.pkl", "byteorder")]
        self.assertEqual(len(used), 2 + 13 + 3 * 9)  # the model's storages, and three for each trained parameter
        for record in used:
            start = record.header_offset + 30 + sum(struct.unpack_from("<HH", data, record.header_offset + 26))
            flip(source, start + record.file_size // 2)
            self.assert_refused(f"is damaged: the CRC of '{record.filename.partition('/')[2]}' is wrong", source)
            source.write_bytes(data)

    def test_a_flipped_bit_in_the_zips_directory_is_refused_or_changes_nothing(self) -> None:
        source = self.saved_run(model := nn.Linear(3, 2, bias=False), optimizer := adamw(model.named_parameters()))
        data, statuses = source.read_bytes(), Counter()
        entry = data.rindex(b"PK\1\2", 0, data.rindex(b"/data/0"))
        for at in [*range(entry, data.index(b"PK\1\2", entry + 1)), *range(len(data) - 22, len(data))]:
            flip(source, at)
            status, errors = self.call(source, result := next(self.paths))
            statuses[status] += 1
            self.assertEqual((len(errors.splitlines()), result.exists()), (status, not status))
            if status == 0:
                self.assert_holds(result, model, optimizer)
            source.write_bytes(data)
        self.assertGreater(statuses[1], 20)

    def views(self) -> tuple[Path, nn.Module, torch.Tensor]:
        """A run whose parameters are strided views of parts of one storage."""
        storage, model = torch.randn(41, 70_000), nn.Module()
        for row in range(40):
            model.register_parameter(f"p{row}", nn.Parameter(storage[row, 5:60_000:1000].view(6, 10).t()))
        return self.saved_run(model, adamw(model.named_parameters())), model, storage

    def test_a_shared_storage_is_checked_once_and_whole(self) -> None:
        source, model, storage = self.views()
        with mock.patch.object(regions.File, "read", autospec=True, side_effect=regions.File.read) as read:
            ours = self.convert(source)
        self.assertLess(sum(call.args[2] for call in read.call_args_list), 2.5 * source.stat().st_size)
        assert_same(read_field(ours, "weight"), dict(model.named_parameters()))
        for row, column in (7, 1005), (40, 0):  # in a view, and in none
            flip(source, at := place_of(source, storage[row, column : column + 8]))
            self.assert_refused("is damaged: the CRC of 'data/0'", source)
            flip(source, at)

    def test_a_bit_that_flips_after_the_crc_was_checked_is_refused(self) -> None:
        source, _, storage = self.views()
        at, sound, reads = place_of(source, storage[7, 1005:1013]), regions.File.read, []

        def unreliable(file: regions.File, first: int, count: int) -> memoryview:
            if file.path == source and first <= at < first + count:
                reads.append(first)
                if len(reads) == 2:
                    flip(source, at)
            return sound(file, first, count)

        with mock.patch.object(regions.File, "read", unreliable):
            self.assert_refused("a checksum is wrong in 'data/0'", source)

    def test_a_file_saved_without_crcs_converts(self) -> None:
        torch.serialization.set_crc32_options(False)
        self.addCleanup(torch.serialization.set_crc32_options, True)
        source = self.saved(self.named_run())
        with zipfile.ZipFile(source) as archive:
            self.assertIsNotNone(archive.testzip())
        self.assert_holds(self.convert(source), self.model, self.optimizer)

    def test_a_file_whose_data_was_never_written_is_refused(self) -> None:
        tree = self.named_run()
        with torch.serialization.skip_data():
            source = self.saved(tree)
        self.assert_refused("the CRC of 'data/", source)

    def distributed(self) -> Path:
        self.model = nn.Linear(3, 2)
        tree = torch.load(self.saved_run(self.model, adamw(self.model.named_parameters())))
        dcp.save(tree, checkpoint_id=(source := next(self.paths)), no_dist=True)
        return source

    def test_a_flipped_bit_in_a_distributed_checkpoint_is_refused(self) -> None:
        file = (source := self.distributed()) / "__0_0.distcp"
        flip(file, at := place_of(file, self.model.weight))
        self.assert_refused("__0_0.distcp is damaged: the CRC of 'data/0'", source)
        flip(file, at)
        flip(file, file.read_bytes().index(struct.pack(">d", 0.01)) + 7)  # the rate, in a pickle of its own
        self.assert_refused("__0_0.distcp is damaged: the CRC of 'data.pkl'", source)

    def test_metadata_that_disagrees_with_the_shards_is_refused(self) -> None:
        path = (source := self.distributed()) / ".metadata"
        for size, words in ((2, 2), "reaches outside"), ((2, 7), "leave a gap"):
            metadata = pickle.loads(path.read_bytes())
            for entry in metadata.state_dict_metadata.values():
                if len(getattr(entry, "size", ())) == 2:
                    entry.size = torch.Size(size)
            path.write_bytes(pickle.dumps(metadata))
            self.assert_refused(words, source)

    def test_a_damaged_checkpoint_of_zerocores_leaves_no_result(self) -> None:
        ours = self.convert(self.saved(self.named_run()))
        state = next(ours.glob("state-*"))
        data = state.read_bytes()
        directions = self.names_flag(names_of(self.model, self.optimizer)), "--format-version=3"
        for at, words in {
            8 + int.from_bytes(data[:8], "little"): "a checksum is wrong",
            data.rindex(b"running_mean"): "a checksum is wrong in 'user_data'",
            data.index(b"exp_avg"): "the checksum of its header is wrong",
            len(data) - 9: "the checksum of its header is wrong",
        }.items():
            flip(state, at)
            for flag in directions:
                self.assert_refused(words, ours, flag)
            flip(state, at)
        os.truncate(state, len(data) - 1)
        self.assert_refused(f"was saved with {len(data)}", ours, directions[0])
        (index := ours / "zerocore.index.json").write_text(index.read_text().replace("0.02", "0.03"))
        self.assert_refused("was edited", ours, directions[0])
