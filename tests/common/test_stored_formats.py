from contextlib import closing

import msgspec
import pytest

from spanledger_common.errors import CorruptDataError, InconclusiveError
from spanledger_common.sqlite import connect_database, open_database
from spanledger_common.state_files import read_state_file, write_state_file


class State(msgspec.Struct):
    version: int
    count: int


def test_state_file_round_trip(tmp_path):
    assert read_state_file(tmp_path / "state.json", State, 1) is None
    write_state_file(tmp_path / "state.json", State(1, 5))
    assert read_state_file(tmp_path / "state.json", State, 1) == State(1, 5)


@pytest.mark.parametrize(
    ("content", "error_type"),
    [('{"version": 2, "count": "new shape"}', InconclusiveError), ('{"version": 1', CorruptDataError)],
)
def test_read_state_file_distinguishes_newer_from_corrupt(tmp_path, content, error_type):
    (tmp_path / "state.json").write_text(content)
    with pytest.raises(error_type, match=r"state\.json"):
        read_state_file(tmp_path / "state.json", State, 1)


def test_open_database_creates_schema_and_rejects_newer_version(tmp_path):
    with closing(open_database(tmp_path / "a.db", "the index", "CREATE TABLE t (x)", 2)) as connection:
        assert connection.execute("SELECT count(*) FROM t").fetchone() == (0,)
    with pytest.raises(InconclusiveError, match="format version 2"):
        open_database(tmp_path / "a.db", "the index", "", 1)


def test_open_database_reports_corrupt_file(tmp_path):
    (tmp_path / "a.db").write_bytes(b"x" * 4096)
    with pytest.raises(CorruptDataError, match="the index"):
        open_database(tmp_path / "a.db", "the index", "", 1)


def test_connect_database_accepts_uri_characters_in_path(tmp_path):
    path = tmp_path / "a %41?#é.sqlite"
    connect_database(path, "rwc").close()
    assert list(tmp_path.iterdir()) == [path]
