"""Claude Code: who decided, which subagent acted, an MCP call's one name, and the working directory."""

from bisect import bisect_right
from collections import defaultdict

from spanledger_audit.events import DECISION_TYPES, Facts
from spanledger_audit.evidence.joining.counters import split_into_epochs
from spanledger_audit.evidence.joining.emitters.revisions import (
    attribute_to_person,
    remove_author,
    revise_facts,
)
from spanledger_audit.evidence.model import RunEvent
from spanledger_audit.paths import UNKNOWN_DIRECTORY, is_relative_path, resolve_path

_GENERIC_MCP_TOOL = "mcp_tool"


def revise_events(events: list[RunEvent]) -> list[RunEvent]:
    """Revise `events` separately for each process, since a session can be resumed in another mode."""
    events = _assign_subagents(_unify_mcp_names(events))
    start_times = [min(event.end for event in epoch.values()) for epoch in split_into_epochs(events)[1:]]
    indexes_by_process: defaultdict[int, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        indexes_by_process[bisect_right(start_times, event.end)].append(index)
    for indexes in indexes_by_process.values():
        revised_events = _resolve_targets(_assign_authors([events[index] for index in indexes]))
        for index, event in zip(indexes, revised_events, strict=True):
            events[index] = event
    return events


def _assign_authors(events: list[RunEvent]) -> list[RunEvent]:
    """Attribute each `user_*` decision to a person if the process is interactive, and otherwise to nobody.

    With `-p` or the SDK, a saved rule and the host program's answer have the same `source` as a person's.
    """
    revise_decision = attribute_to_person if _is_interactive(events) else remove_author
    return [
        revise_decision(event)
        if event.facts.type in DECISION_TYPES and _has_user_source(event.facts)
        else event
        for event in events
    ]


def _has_user_source(decision: Facts) -> bool:
    source = decision.attributes.get("source") or decision.attributes.get("decision_source")
    return str(source).startswith("user_") or decision.decided_by == "person"


def _is_interactive(events: list[RunEvent]) -> bool:
    """Return whether `events` show the terminal interface, and none shows `-p` or the SDK.

    A model call has the mode in `query_source`. Only the terminal interface adds `decision_source` to a
    result, which is the only evidence in records that were signed without `activity` events.
    """
    modes = {str(event.facts.attributes.get("query_source")).partition(":")[0] for event in events}
    return "sdk" not in modes and (
        "repl_main_thread" in modes or any("decision_source" in event.facts.attributes for event in events)
    )


def _unify_mcp_names(events: list[RunEvent]) -> list[RunEvent]:
    """Give every report of an MCP call the name `mcp__<server>__<tool>`, if any of them shows it."""
    names_by_call: dict[str, str] = {}
    for facts in (event.facts for event in events if event.facts.call_id):
        if facts.tool.startswith("mcp__"):
            names_by_call[facts.call_id] = facts.tool
        elif facts.tool == _GENERIC_MCP_TOOL and "/" in facts.action:
            names_by_call.setdefault(facts.call_id, "mcp__" + facts.action.replace("/", "__", 1))
    return [
        revise_facts(event, tool=name)
        if (name := names_by_call.get(event.facts.call_id))
        and name != event.facts.tool
        and (event.facts.tool == _GENERIC_MCP_TOOL or name.endswith(f"__{event.facts.tool}"))
        else event
        for event in events
    ]


def _assign_subagents(events: list[RunEvent]) -> list[RunEvent]:
    """Set the agent of each event with an `agent_id`, and of the other reports of its call.

    The name is the subagent's type from any record with that id. Failing that, it is the delegate of the
    delegations that were in progress, if they have only one, and otherwise the id itself.
    """
    names_by_id: dict[str, str] = {}
    first_times: dict[str, int] = {}
    ids_by_call: dict[str, str] = {}
    for facts in (event.facts for event in events):
        if agent_id := _get_agent_id(facts):
            first_times.setdefault(agent_id, facts.time)
            if name := facts.attributes.get("agent_type") or facts.attributes.get("agent.name"):
                names_by_id[agent_id] = str(name)
            if facts.call_id:
                ids_by_call[facts.call_id] = agent_id
    delegations = [event for event in events if event.facts.type == "delegation"]
    for agent_id in first_times.keys() - names_by_id.keys():
        time = first_times[agent_id]
        names = {event.facts.delegate for event in delegations if event.facts.time <= time <= event.end}
        names_by_id[agent_id] = (names.pop() if len(names) == 1 else "") or agent_id
    return [
        revise_facts(
            event, agent=names_by_id[agent_id], attributes=event.facts.attributes | {"agent_id": agent_id}
        )
        if (agent_id := _get_agent_id(event.facts) or ids_by_call.get(event.facts.call_id, ""))
        else event
        for event in events
    ]


def _get_agent_id(facts: Facts) -> str:
    return str(facts.attributes.get("agent_id") or "")


def _resolve_targets(events: list[RunEvent]) -> list[RunEvent]:
    """Resolve the relative targets of each Bash call against the directory that earlier calls changed to.

    The directory is kept only after a command of the main agent that did not fail.
    """
    calls: defaultdict[str, list[RunEvent]] = defaultdict(list)
    for event in events:
        if event.facts.tool == "Bash" and event.facts.call_id and not _get_agent_id(event.facts):
            calls[event.facts.call_id].append(event)
    directory = ""
    revisions: dict[int, RunEvent] = {}  # by object id
    for call_events in calls.values():
        for event in call_events:
            if directory and any(map(is_relative_path, event.facts.targets)):
                unresolved = (*event.facts.unresolved_targets, *filter(is_relative_path, event.facts.targets))
                targets = _resolve_call_targets(directory, event.facts.targets)
                revisions[id(event)] = revise_facts(event, targets=targets, unresolved_targets=unresolved)
        changes = (
            facts.directory_change
            for facts in (event.facts for event in call_events)
            if facts.type == "effect" and not facts.disposition and facts.status != "error"
        )
        if change := next(filter(None, changes), ""):
            directory = resolve_path(directory, change)
            directory = "" if directory == "." else directory
    return [revisions.get(id(event), event) for event in events]


def _resolve_call_targets(directory: str, targets: tuple[str, ...]) -> tuple[str, ...]:
    """Return `targets` as seen from `directory`, followed by the originals if it may be outside the project.

    Claude Code returns to the project's directory after a `cd` that leaves it, and does not report that.
    """
    resolved_targets = [resolve_path(directory, target) for target in targets]
    is_inside_project = is_relative_path(directory) and directory.partition("/")[0] != ".."
    if is_inside_project or directory.startswith(UNKNOWN_DIRECTORY):
        return tuple(dict.fromkeys(resolved_targets))
    return tuple(dict.fromkeys([*resolved_targets, *targets]))
