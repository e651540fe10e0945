"""A copy of a capture has new ids, and otherwise reports the same as the original."""

import pytest

from benchmarks.support.captures import Capture
from spanledger_collector.dialects import DialectSettings, TelemetryReader
from spanledger_collector.otlp.decode import decode_request
from tests.support.dialects import join_observations
from tests.support.shared import require_shared_path


def join_runs(requests):
    reader = TelemetryReader(DialectSettings())
    return join_observations(
        observation
        for request in requests
        for group in decode_request(*request).groups
        for record in group.records
        for observation in reader.get_emitter_reader(group.emitter).read_observations(record)
    )


def list_effects(runs):
    return sorted((effect.facts.tool, effect.status) for run in runs for effect in run.effects)


@pytest.mark.parametrize("name", ["strands-approval", "vercel-ai-v7"], ids=["protobuf", "json"])
def test_copy_requests_yields_new_runs_with_same_effects(name):
    capture = Capture(require_shared_path("captures", name))
    original_runs = join_runs(capture.requests)
    copied_runs = join_runs([*capture.copy_requests(0), *capture.copy_requests(1)])
    assert list_effects(original_runs)
    assert list_effects(copied_runs) == sorted(list_effects(original_runs) * 2)
    assert len({run.id for run in (*original_runs, *copied_runs)}) == 3 * len(original_runs)
