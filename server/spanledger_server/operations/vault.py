"""Operations that reveal vault content and the identity behind a pseudonym. Each call is logged."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from spanledger_audit.retention.person_search import iter_identity_names
from spanledger_audit.store.reader import EntryFilter
from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
lazy from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN
lazy from spanledger_collector.privacy import compute_pseudonym


class _RevealArguments(OperationArguments, kw_only=True):
    purpose: Annotated[str, Meta(description="Recorded in the audit log.")]

    def __post_init__(self) -> None:
        if not self.purpose.strip():
            raise ValueError("a purpose is required")


class RevealContentArguments(_RevealArguments, kw_only=True):
    run: str = ""
    event_id: str = ""
    index: Annotated[
        int | None, Meta(description="Specify exactly one of `run`, `event_id` and `index`.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.run) + bool(self.event_id) + (self.index is not None) != 1:
            raise ValueError("specify exactly one of a run, an event id, an index and a pseudonym")


class RevealPseudonymArguments(_RevealArguments, kw_only=True):
    pseudonym: str


class RevealedContent(Struct):
    index: int
    classification: str
    content: Annotated[dict[str, Any], Meta(description="Values by attribute key.")]


class RevealedPerson(Struct):
    pseudonym: str
    name: str


@operation("audit.reveal", Role.AUDITOR, is_mutating=True)
def reveal_content(
    call: OperationCall[WriterContext], arguments: RevealContentArguments
) -> Iterator[RevealedContent]:
    """Decrypt the vault content of a run, an event or an entry."""
    log = call.context.tenants.get_log(call.tenant)
    if arguments.index is None:
        events = log.reader.iter_events(EntryFilter(run=arguments.run, event_id=arguments.event_id))
        indexes = [event.index for event in events]
    else:
        indexes = [arguments.index]
    for decrypted in log.reveal_content(indexes, by=call.caller.subject, purpose=arguments.purpose):
        yield RevealedContent(
            decrypted.index, decrypted.classification, msgspec.json.decode(decrypted.content)
        )


@operation("audit.reveal_pseudonym", Role.AUDITOR, is_mutating=True)
def reveal_pseudonym(
    call: OperationCall[WriterContext], arguments: RevealPseudonymArguments
) -> Iterator[RevealedPerson]:
    """Find the identity behind a pseudonym.

    No reverse mapping is stored, so this tests the names in the audit log. An erased name is not found.
    """
    if not re.fullmatch(PSEUDONYM_PATTERN, arguments.pseudonym):
        raise InvalidInputError("pseudonym must be p_ followed by 20 hexadecimal digits")
    log, checked_names = call.context.tenants.get_log(call.tenant), set[str]()
    details = {"purpose": arguments.purpose, "pseudonym": arguments.pseudonym}
    log.record_access("reveal_pseudonym", details, by=call.caller.subject)
    for event in log.reader.iter_events():
        for name in set(iter_identity_names(event.identities) if event.identities else ()) - checked_names:
            checked_names.add(name)
            if compute_pseudonym(log.secrets, name) == arguments.pseudonym:
                yield RevealedPerson(arguments.pseudonym, name)
                return
    raise NotFoundError("no audit record names anyone with this pseudonym")
