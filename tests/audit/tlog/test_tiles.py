import json
from base64 import b64decode
from collections import Counter, defaultdict

import pytest

from spanledger_audit import tlog
from spanledger_audit.tlog import ENTRY_BUNDLE_LEVEL, Tile
from spanledger_common.errors import InvalidInputError, TooLargeError
from tests.support.shared import require_shared_path
from tests.support.tlog import MemoryLog


@pytest.mark.parametrize(
    ("tile", "path"),
    [
        (Tile(0, 0), "tile/0/000"),
        (Tile(2, 1234067, 5), "tile/2/x001/x234/067.p/5"),
        (Tile(ENTRY_BUNDLE_LEVEL, 1000, 255), "tile/entries/x001/000.p/255"),
    ],
)
def test_tile_path_round_trips(tile, path):
    assert tile.path == path
    assert Tile.from_path(path) == tile


@pytest.mark.parametrize(
    "path",
    [
        "0/0",
        "00/000",
        "64/000",
        "0/x000/001",
        "0/001/002",
        "0/000.p/0",
        "0/000.p/256",
        "0/000.p/01",
        "../000",
    ],
)
def test_from_path_rejects_non_canonical_path(path):
    with pytest.raises(tlog.MalformedDataError):
        Tile.from_path(f"tile/{path}")


def test_iter_tiles_matches_specification_example():
    shapes = Counter(
        (tile.level, tile.width) for tile in tlog.iter_tiles(70_000) if tile.level != ENTRY_BUNDLE_LEVEL
    )
    assert shapes == {(0, 256): 273, (0, 112): 1, (1, 256): 1, (1, 17): 1, (2, 1): 1}


def test_iter_tiles_yields_only_new_tiles():
    sizes = [0, 1, 255, 256, 257, 512, 65_535, 65_536, 70_000]
    for index, size in enumerate(sizes):
        for old_size in sizes[: index + 1]:
            assert set(tlog.iter_tiles(size, old_size)) == set(tlog.iter_tiles(size)) - set(
                tlog.iter_tiles(old_size)
            )


def test_frontier_hashes_suffice_for_proofs_from_tiles():
    log, frontier = MemoryLog(70_000), tlog.Frontier()
    levels = defaultdict(list, {0: log.leaves})
    for start in range(0, 70_000, 999):
        for level, position, digest in frontier.append_hashes(log.leaves[start : start + 999]):
            assert position == len(levels[level])
            levels[level].append(digest)
    for size in (1, 255, 256, 257, 65_536, 70_000):
        reader = tlog.TileReader(
            size, lambda tile: b"".join(levels[tile.level][tile.start : tile.start + tile.width])
        )
        assert tlog.compute_root_hash(size, reader) == log.compute_root(size)
        for index in (0, size // 3, size - 1):
            assert tlog.prove_inclusion(index, size, reader) == tlog.prove_inclusion(index, size, log)
            assert tlog.prove_consistency(index, size, reader) == tlog.prove_consistency(index, size, log)


def test_tile_reader_rejects_short_tile_and_hash_outside_tree():
    reader = tlog.TileReader(3, lambda _: bytes(95))
    with pytest.raises(tlog.MalformedDataError, match=r"tile/0/000\.p/3 has 95 bytes"):
        reader.read_hash(0, 0)
    with pytest.raises(InvalidInputError):
        reader.read_hash(2, 0)


def test_bundle_round_trips_and_rejects_invalid_input():
    entries = [b"", b"a", bytes(tlog.MAX_ENTRY_BYTES)]
    bundle = tlog.encode_bundle(entries)
    assert bundle.startswith(b"\0\0\0\1a\xff\xff")
    assert tlog.decode_bundle(bundle) == entries
    for corrupt_bundle in (bundle[:-1], bundle + b"\0", bytes(2 * 257)):
        with pytest.raises(tlog.MalformedDataError):
            tlog.decode_bundle(corrupt_bundle)
    with pytest.raises(TooLargeError):
        tlog.encode_bundle([bytes(tlog.MAX_ENTRY_BYTES + 1)])


def test_tiles_written_by_tessera_verify():
    vector = json.loads(require_shared_path("vectors", "tessera-log.json").read_text())
    files = {path: b64decode(data) for path, data in vector["files_base64"].items()}
    keys = [tlog.Verifier.from_text(vector["vkey"])]
    latest = tlog.open_checkpoint(files["checkpoint"], keys)
    reader = tlog.TileReader(latest.size, lambda tile: files[tile.path])
    assert latest.size == 15
    for size in range(16):
        old_checkpoint = tlog.open_checkpoint(files[f"checkpoint.{size}"], keys)
        proof = tlog.prove_consistency(size, latest.size, reader)
        tlog.check_consistency(proof, old_checkpoint.size, old_checkpoint.root, latest.size, latest.root)
    bundle = files[next(tlog.iter_tiles(latest.size)).path]
    entries = tlog.decode_bundle(bundle)
    assert tlog.encode_bundle(entries) == bundle
    frontier = tlog.Frontier()
    frontier.append_hashes(map(tlog.hash_leaf, entries))
    assert frontier.compute_root() == latest.root
