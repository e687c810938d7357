"""The three versions of the format, read and written. The references are python_peer.py and the specification."""

import json
import shutil
import struct
from pathlib import Path
from unittest import mock

import torch
from convert_support import Converting, assert_same, edit_index, peer, read_field, tensors
from safetensors.numpy import load_file
from xxhash import xxh3_64_intdigest

VERSION_1, VERSION_2 = peer.SAMPLES / "version_1", peer.SAMPLES / "version_2"
FIELDS = ["weight", "exp_avg", "exp_avg_sq", "weight_average"]


def write_rank(folder: Path, rank: int, contents: dict[str, torch.Tensor]) -> int:
    """With the stamp 7. Returns the file's size."""
    data = {name: tensor.numpy().tobytes() for name, tensor in contents.items()}
    blocks = [text[at : at + 65536] for text in data.values() for at in range(0, len(text), 65536)]
    sums = b"".join(struct.pack("<Q", xxh3_64_intdigest(block)) for block in blocks)
    layout = {name: ("U8", 1) if value.dtype == torch.uint8 else ("F32", 4) for name, value in contents.items()}
    header, end = {"__metadata__": {"stamp": "7", "rank": str(rank)}}, 0
    for name, (kind, width) in (layout | {"checksums": ("U64", 8)}).items():
        size = len(data.get(name, sums + bytes(8)))
        header[name] = {"dtype": kind, "shape": [size // width], "data_offsets": [end, (end := end + size)]}
    opening = struct.pack("<Q", len(text := json.dumps(header).encode())) + text
    seal = struct.pack("<Q", xxh3_64_intdigest(sums, seed=xxh3_64_intdigest(opening)))
    return (folder / f"state-7-{rank}.safetensors").write_bytes(opening + b"".join(data.values()) + sums + seal)


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.tensor(list(data), dtype=torch.uint8)


def user_data(checkpoint: Path) -> list[tuple[bytes, bytes]]:
    files = map(load_file, sorted(checkpoint.glob("state-*")))
    return [(file["user_data"].tobytes(), file["policies"].tobytes()) for file in files]


class Versions(Converting):
    def forged(self, rows: int = 4, columns: int = 6, segments: int = 1) -> Path:
        """Version 3 with every key. One matrix is cut by columns into three parts, and those into two slices each."""
        (folder := next(self.paths)).mkdir()
        self.state = {field: torch.rand(rows, columns) for field in FIELDS}
        run, sizes = columns // 3 // segments, []
        for rank in range(6):
            part = [column for column in range(columns) if column // run % 3 == rank // 2]
            contents = {f"{f}/w": whole[:, part].flatten().chunk(2)[rank % 2] for f, whole in self.state.items()}
            extras = {"policies": b'{"Placement":{"n":%d}}' % rank, "user_data": b"place %d" % rank, "new": b"?"}
            sizes.append(write_rank(folder, rank, contents | {key: as_tensor(data) for key, data in extras.items()}))
        entry = {"shape": [rows, columns], "group": 0, "trainable": True, "frozen": False, "steps": 9}
        entry |= {"runs": [[0, 1, 6, rows * columns // 6]], "parts": [3, run], "later_rows": [[1, 4]]}
        (folder / "zerocore.index.json").write_text('{"checksum":""}')
        edit_index(
            folder,
            **{"format": "zerocore-checkpoint", "version": 3, "stamp": 7, "file_bytes": sizes, "futile_skips": 3},
            **{"moments": FIELDS[1:3], "average": True, "parameters": {"w": entry}, "policies": {"Norm": {"x": "inf"}}},
            groups=[{"lr": 0.5, "beta1": 0.75, "beta2": 0.875, "eps": 1e-8, "weight_decay": 0.0}],
            **{"rules": ["AdamW"], "lineage": [[2, 3], [5, 7]], "seed": 2**64 - 1, "unknown": [1]},
        )
        return folder

    def assert_state(self, checkpoint: Path) -> None:
        assert_same({field: read_field(checkpoint, field)["w"] for field in FIELDS}, self.state)

    def test_another_systems_run_becomes_version_3(self) -> None:
        index = peer.read_index(ours := self.convert(self.saved(self.named_run())))
        self.assertEqual((index["version"], index["rules"]), (3, ["AdamW", "AdamW"]))
        self.assertEqual(index["lineage"], [[index["stamp"], index["stamp"]]])
        self.assertFalse(index.keys() & {"seed", "average"})
        self.assert_holds(ours, self.model, self.optimizer)

    def test_another_systems_run_becomes_an_older_version_on_request(self) -> None:
        source = self.saved(self.named_run())
        for version in 1, 2:
            flag = f"--format-version={version}"
            self.assert_refused(f"version {version} cannot hold .*'AdamW'.*--allow-loss rules", source, flag)
            index = peer.read_index(ours := self.convert(source, flag, "--allow-loss=rules"))
            self.assertEqual((index["version"], index.keys() & {"rules", "lineage"}), (version, set()))
            self.assert_holds(ours, self.model, self.optimizer)

    def test_the_sample_of_version_1_goes_to_pytorch(self) -> None:
        names = self.names_flag({"groups": [["frozen"], ["weight"]]})
        back = torch.load(self.convert(VERSION_1, names, "--rule=AdamW"), weights_only=True)
        assert_same(back["model"]["weight"], torch.arange(512.0).view(4, 128) / 199)
        self.assertEqual((back["model"]["frozen"].item(), back["model"]["base"].tolist()), (-3, [1, 2, 3]))
        state = back["optimizer"]["state"][1]  # after two gradients of 0.5
        torch.testing.assert_close(state["exp_avg"], torch.full((4, 128), 0.5 * (1 - 0.9**2)))
        self.assertEqual((state["step"], back["scaler"]["scale"]), (2, 2))
        self.assertEqual([bytes(data.tolist()) for data in back["user_data"]], [b"a", b"b"])
        self.assertIn("requires_grad: 'frozen'", self.report)

    def test_the_sample_of_version_2_goes_to_pytorch(self) -> None:
        back = torch.load(self.convert(VERSION_2, self.names_flag({"groups": [["wide"], []]}), "--rule=AdamW"))
        for number, name in enumerate(["wide", "tall", "table", "gain", "expert"]):
            found = back["model"][name]
            assert_same(found, torch.tensor(peer.first_values(number, found.shape)).to(found.dtype))

    def test_the_samples_go_to_every_version(self) -> None:
        for sample in VERSION_1, VERSION_2:
            before = peer.read_index(sample)
            newest = self.convert(sample, "--format-version=3")
            added = {"version": 3, "rules": [None, None], "lineage": [[before["stamp"]] * 2]}
            unknown = {"checksum": mock.ANY, "file_bytes": mock.ANY}
            self.assertEqual(peer.read_index(newest), before | added | unknown)
            again = self.convert(newest, f"--format-version={before['version']}")
            self.assertEqual(peer.read_index(again), before | unknown)
            oldest = self.convert(newest, "--format-version=1")
            names = self.names_flag({"groups": [["frozen"], ["weight"]] if sample == VERSION_1 else [[], []]})
            results = [torch.load(self.convert(path, names, "--rule=AdamW")) for path in (sample, again, oldest)]
            for result in results:
                del result["optimizer"]["param_groups"]
            assert_same(results[1:], [results[0]] * 2)

    def test_parts_of_any_length_are_put_in_order(self) -> None:
        names = self.names_flag({"groups": [["w"]]})
        # A block holds several turns, some of a turn's runs, or some of a run. The last are in several checked ranges.
        for block, shape in (40, (10, 18, 2)), (16, (4, 21, 1)), (16, (2, 111, 1)), (1 << 16, (302, 900, 3)):
            with self.subTest(shape), mock.patch.object(tensors, "BLOCK_ELEMENTS", block):
                self.assert_state(source := self.forged(*shape))
                back = torch.load(self.convert(source, names, "--allow-loss=later_rows"))
                found = {"weight": back["model"]["w"], "weight_average": back["weight_average"]["w"]}
                assert_same(found | back["optimizer"]["state"][0], self.state | {"step": torch.tensor(9.0)})
                self.assertIn("Left out: 'Norm.x', 'seed'", self.report)
                self.assert_state(
                    self.convert(source, "--format-version=1", "--allow-loss=rules,lineage,seed,later_rows")
                )

    def test_a_change_of_version_keeps_all_else(self) -> None:
        before = peer.read_index(source := self.forged()) | {"checksum": mock.ANY, "file_bytes": mock.ANY}
        self.assertEqual(peer.read_index(self.convert(source, "--format-version=3")), before)
        for key in "rules", "lineage", "seed":
            del before[key]
        del before["parameters"]["w"]["later_rows"]
        for version in 2, 1:
            older = self.convert(source, f"--format-version={version}", "--allow-loss=rules,lineage,seed,later_rows")
            self.assertEqual(self.report.count("Lost, as allowed"), 4)
            self.assertEqual(peer.read_index(older), before | {"version": version})
            self.assertEqual(user_data(older), user_data(source))
            self.assertEqual(load_file(older / "state-7-5.safetensors")["new"].tobytes(), b"?")
            self.assert_state(older)
            before["parameters"]["w"] = before["parameters"]["w"] | {"runs": [[0, 1, 1, 24]]}
            before["parameters"]["w"].pop("parts", None)

    def test_each_loss_needs_its_own_permission(self) -> None:
        source = self.forged()
        losses = {"rules": "'AdamW'", "lineage": "lineage", "seed": str(2**64 - 1), "later_rows": "added later to 'w'"}
        for name, words in losses.items():
            others = ",".join(losses.keys() - {name})
            self.assert_refused(f"cannot hold [^;]*{words}[^;]*", source, "--format-version=2", "--allow-loss", others)

    def test_later_rows_do_not_fit_one_step_count(self) -> None:
        source, names = self.forged(), self.names_flag({"groups": [["w"]]})
        self.assert_refused("added later to 'w'.*--allow-loss later_rows", source, names)
        edit_index(source, parameters=lambda old: {"w": old["w"] | {"later_rows": [[2, 9]]}})
        self.assertEqual(torch.load(self.convert(source, names))["optimizer"]["state"][0]["step"], 9)

    def test_an_older_version_does_not_have_the_keys_of_version_3(self) -> None:
        edit_index(source := self.forged(), version=2)
        index = peer.read_index(self.convert(source, "--format-version=3"))
        self.assertEqual((index["rules"], index["lineage"], "seed" in index), ([None], [[7, 7]], False))

    def test_the_checksum_comes_before_the_version(self) -> None:
        source = shutil.copytree(VERSION_1, next(self.paths))
        (path := source / "zerocore.index.json").write_text(path.read_text().replace('"version":1', '"version":5'))
        self.assert_refused("is damaged", source, "--format-version=3")
        edit_index(source, version=5)
        self.assert_refused("format version 5: use a newer zerocore", source, "--format-version=3")

    def test_an_index_that_breaks_the_format_is_refused(self) -> None:
        keys = [{"rules": []}, {"rules": [1]}, {"lineage": []}, {"lineage": [[1, 8]]}, {"lineage": [[10**18, 7]]}]
        entries = [{"later_rows": rows} for rows in ([[0, 1]], [[4, 1]], [[1, 10]], [[2, 1], [1, 1]], [[1, 1], [2, 2]])]
        entries += [{"parts": [5, 1]}, {"runs": [[1, 1, 6, 4]]}, {"runs": [[0, 1, 5, 4]]}, {"group": 1}]
        for change in [*keys, {"seed": 2**64}]:
            edit_index(source := self.forged(), **change)
            self.assert_refused(f"breaks the format in '{next(iter(change))}'", source, "--format-version=3")
        for change in entries:
            edit_index(source := self.forged(), parameters=lambda old, change=change: {"w": old["w"] | change})
            self.assert_refused("breaks the format in 'w'", source, "--format-version=3")
        edit_index(source := self.forged(), parameters=lambda old: {"w": old["w"] | {"runs": [[0, 1, 3, 8]]}})
        self.assert_refused("lacks its 8 elements of 'weight/w'", source, "--format-version=3")

    def test_two_ranks_files_that_changed_places_are_refused(self) -> None:
        source = self.forged()
        shutil.copyfile(source / "state-7-0.safetensors", source / "state-7-1.safetensors")
        self.assert_refused("state-7-1.safetensors belongs to another checkpoint or rank", source, "--format-version=3")
