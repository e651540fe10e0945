import pytest

from spanledger_collector.records import TelemetryRecord
from spanledger_evals.traces.messages import extract_conversation

MESSAGES_JSON = '[{"role": "user", "parts": [{"content": "hello"}]}, {"role": "assistant", "content": "hi"}]'


@pytest.mark.parametrize(
    ("attributes", "events"),
    [
        ({"gen_ai.input.messages": MESSAGES_JSON}, ()),
        ({"pydantic_ai.all_messages": MESSAGES_JSON}, ()),
        ({"input.value": '{"messages": [["user", "hello"]]}'}, ()),
        ({"input.value": "hello"}, ()),
        ({"ai.prompt": '{"prompt": "hello"}'}, ()),
        ({}, (TelemetryRecord("event", "gen_ai.user.message", 1, {"content": '[{"text": "hello"}]'}),)),
    ],
)
def test_extract_conversation_returns_input_without_answer(attributes, events):
    assert extract_conversation(TelemetryRecord("span", "agent", 1, attributes, events=events)) == [
        ("user", "hello")
    ]
