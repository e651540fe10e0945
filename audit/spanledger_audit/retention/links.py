"""Finds the delegations of protected runs, and logs them as links so that a verifier can follow them.

A delegation names the other run only in its facts, and a verifier has no secret to compute that run's tag.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

from spanledger_audit.events import Facts
from spanledger_audit.model.controls import (
    MAX_ITEMS_PER_ENTRY,
    RULES_VERSION,
    RulesUpgrade,
    TagLinks,
    encode_control,
)
from spanledger_audit.model.entries import EntryStore
from spanledger_audit.model.leaves import NO_TAG, RUN_TAG_SLICE, TRACE_TAG_SLICE, decode_part, is_known_event
from spanledger_audit.model.log_state import LogState
from spanledger_audit.model.retention_rules import iter_marked_tags
from spanledger_audit.model.tag_scope import TagLink, TagScopes
from spanledger_audit.store.appender import LogAppender

type TagFunction = Callable[[str], bytes]  # computes the tag of a run id
type LogWithState = tuple[EntryStore, LogState]

_DELEGATE_RUN_KEY = b'"delegate_run"'
_SCOPE_NAME = b""


class DelegationLinker:
    """Pass `find_links` to the scopes that a deletion consults, and call `log_links` in its transaction."""

    def __init__(self, compute_tag: TagFunction) -> None:
        self._compute_tag = compute_tag
        self._pending_links: set[TagLink] = set()

    def find_links(self, entries: EntryStore, indexes: list[int]) -> Iterator[TagLink]:
        """Yield a link from the run or trace of each delegation at `indexes` to the run that it names."""
        for _, leaf, facts_part, _ in entries.iter_rows_at(indexes):
            # Searching for the key is much cheaper than decoding.
            if facts_part and _DELEGATE_RUN_KEY in facts_part and is_known_event(leaf):
                facts = decode_part(facts_part, Facts)
                if facts and facts.delegate_run:
                    source = leaf[RUN_TAG_SLICE] if leaf[RUN_TAG_SLICE] != NO_TAG else leaf[TRACE_TAG_SLICE]
                    link = source, self._compute_tag(facts.delegate_run)
                    self._pending_links.add(link)
                    yield link

    def log_links(self, store: LogAppender, now: int) -> None:
        """Append the links found so far and, if any run can be protected, the version of the rules."""
        log_state = store.log_state
        if any(hold.control.run for hold in log_state.get_active_holds()) or any(
            policy.control.extended for policy in log_state.policies[-1:]
        ):
            upgrade_rules(store, now)
        add_links(store, self._pending_links, now)
        self._pending_links = set()


def upgrade_rules(store: LogAppender, now: int) -> None:
    """Append the entry from which a verifier applies the current rules, unless the log has it."""
    if store.log_state.rules_upgrade_index is None:
        store.add_entry(encode_control(RulesUpgrade(RULES_VERSION)), now)


def add_links(store: LogAppender, links: set[TagLink], now: int) -> None:
    """Append those of `links` that the log lacks."""
    if links:
        new_links = links.difference(*(logged.control.links for logged in store.log_state.links))
        for batch in batched(sorted(new_links), MAX_ITEMS_PER_ENTRY // 2, strict=False):
            store.add_entry(encode_control(TagLinks(batch)), now)


def find_marked_tags(logs: Iterable[LogWithState]) -> set[bytes]:
    """Return the tags of the key events and extensions in `logs`: the roots of the extended period."""
    return {
        tag
        for entries, log_state in logs
        for _, *tags in iter_marked_tags(entries, log_state)
        for tag in tags
    }


def find_scope_tags(
    logs: Sequence[LogWithState], root_tags: Iterable[bytes], compute_tag: TagFunction
) -> set[bytes]:
    """Return the run, trace and decision tags in the scope of `root_tags`, across all `logs`."""
    scopes_by_log = [TagScopes(DelegationLinker(compute_tag).find_links) for _ in logs]
    tags = set(root_tags) - {NO_TAG}
    while any(scopes.tags != tags for scopes in scopes_by_log):
        for scopes, (entries, log_state) in zip(scopes_by_log, logs, strict=True):
            for tag in tags - scopes.tags:
                scopes.add_root(_SCOPE_NAME, tag)
            scopes.scan_new_entries(entries, log_state)
            tags |= scopes.tags
    return tags
