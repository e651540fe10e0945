"""Propagation of failures along the dependencies that the telemetry declares."""

from collections.abc import Iterator, Sequence

from spanledger_analysis.attribution.steps import Step
from spanledger_audit.events import Facts
from spanledger_audit.evidence import Run


def find_root_failures(run: Run, steps: Sequence[Step]) -> dict[Step, Step]:
    """Map each failed step that depends on another failed step to the first failure in its chain.

    An event depends on the events in its `depends_on`, on the producers of its inputs, and on its child
    spans. A chain can pass through events that did not fail.
    """
    failed_steps = {id(step.event): step for step in steps if step.failed and step.kind != "end"}
    if len(failed_steps) < 2:
        return {}
    roots_by_link: dict[tuple[str, str], Step] = {}
    roots: dict[Step, Step] = {}
    for event in sorted(run.events, key=lambda event: event.end):  # child spans precede their parent
        facts, step = event.facts, failed_steps.get(id(event))
        root = next((roots_by_link[link] for link in _iter_input_links(facts) if link in roots_by_link), None)
        if root and step:
            roots[step] = root
        if origin := root or step:
            for link in _iter_output_links(facts, failed=step is not None):
                roots_by_link.setdefault(link, origin)
    return roots


def _iter_input_links(facts: Facts) -> Iterator[tuple[str, str]]:
    yield from (("event", event_id) for event_id in facts.depends_on)
    yield from (("reference", reference) for reference in facts.input_refs)
    if facts.source == "span":
        yield "span", facts.span_id


def _iter_output_links(facts: Facts, *, failed: bool) -> Iterator[tuple[str, str]]:
    yield "event", facts.event_id
    yield from (("reference", reference) for reference in facts.output_refs)
    if failed and facts.source == "span" and facts.parent_span_id:
        yield "span", facts.parent_span_id
