"""A simulated fleet of agents: seeded runs over the last few days, sent as OTLP. No agent is executed.

Start at `catalog`, which defines the services, tasks and fault rates. `simulated_run` scripts one run,
`agent` emits the spans for each of its actions, and `spans` builds the protobuf messages.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from random import Random
from typing import NamedTuple

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanledger_cli.demo.fleet.catalog import (
    BASELINE_VERSION,
    REGRESSED_SERVICE,
    REGRESSED_VERSION,
    SERVICES,
    SIMULATED_HOURS,
    TEAMS,
    Release,
    Service,
)
from spanledger_cli.demo.fleet.simulated_run import SimulatedRun
from spanledger_cli.demo.fleet.spans import NANOSECONDS_PER_SECOND, build_export_request
from spanledger_common.errors import UnavailableError

__all__ = [
    "BASELINE_VERSION",
    "REGRESSED_SERVICE",
    "REGRESSED_VERSION",
    "TEAMS",
    "FleetSummary",
    "generate_fleet_requests",
    "send_fleet",
]

DEFAULT_SEED = 5
NANOSECONDS_PER_HOUR = 3600 * NANOSECONDS_PER_SECOND
MAX_RUN_HOURS = 0.5
TIMEOUT_SECONDS = 120


class FleetBatch(NamedTuple):
    team: str
    run_count: int
    request: ExportTraceServiceRequest


class FleetSummary(NamedTuple):
    run_count: int
    service_count: int
    day_count: int


def send_fleet(url: str, token: str | Mapping[str, str] = "", *, seed: int = DEFAULT_SEED) -> FleetSummary:
    """Send the fleet to the OTLP/HTTP `url`. `token` is one token, or maps each of TEAMS to a token."""
    run_count = 0
    with httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_SECONDS) as client:
        for batch in generate_fleet_requests(time.time_ns(), seed):
            headers = {"content-type": "application/x-protobuf"}
            if secret := token if isinstance(token, str) else token[batch.team]:
                headers["authorization"] = f"Bearer {secret}"
            try:
                client.post(
                    "/v1/traces", content=batch.request.SerializeToString(), headers=headers
                ).raise_for_status()
            except httpx.HTTPError as error:
                raise UnavailableError(
                    f"cannot send the simulated fleet to {url}: {str(error).splitlines()[0]}"
                ) from error
            run_count += batch.run_count
    return FleetSummary(run_count, len(SERVICES), SIMULATED_HOURS // 24)


def generate_fleet_requests(now_ns: int, seed: int = DEFAULT_SEED) -> Iterator[FleetBatch]:
    """Yield one request per release. `seed` determines the runs. The last ends shortly before `now_ns`."""
    for service in SERVICES:
        traces_by_release: defaultdict[Release, list[list[Span]]] = defaultdict(list)
        for run_index in range(service.run_count):
            random = Random(f"{seed} {service.name} {run_index}")
            age_hours = _sample_age_hours(service, run_index, random)
            release = [release for release in service.releases if release.hours_ago >= age_hours][-1]
            run = SimulatedRun(
                service, release, run_index, now_ns - int(age_hours * NANOSECONDS_PER_HOUR), random
            )
            traces_by_release[release].append(
                run.generate_spans(service.violations.get(service.run_count - run_index))
            )
        for release, traces in traces_by_release.items():
            resource = {
                "service.name": service.name,
                "service.version": release.version,
                "spanledger.harness.version": release.version,
                "service.namespace": "simulated",
                "deployment.environment.name": "simulated",
            }
            spans = [span for trace in traces for span in trace]
            yield FleetBatch(service.team, len(traces), build_export_request(resource, spans))


def _sample_age_hours(service: Service, run_index: int, random: Random) -> float:
    """Return how many hours ago the run at `run_index` started. Traffic grows, so more runs are recent."""
    remaining_fraction = 1 - (run_index + random.random()) / service.run_count
    return MAX_RUN_HOURS + (SIMULATED_HOURS - MAX_RUN_HOURS) * remaining_fraction * (
        0.75 + 0.25 * remaining_fraction
    )
