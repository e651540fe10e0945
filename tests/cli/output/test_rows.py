import json

import msgspec

from spanledger_cli.output.rows import print_rows


class WitnessRow(msgspec.Struct):
    name: str
    last_error: str = msgspec.field(name="error")


def test_print_rows_names_columns_by_json_key(capsys):
    rows = [WitnessRow("first", "timeout")]
    print_rows(rows, ("name", "error"), as_json=False)
    assert capsys.readouterr().out == "NAME   ERROR\nfirst  timeout\n"
    print_rows(rows, ("name", "error"), as_json=True)
    assert json.loads(capsys.readouterr().out) == {"name": "first", "error": "timeout"}
