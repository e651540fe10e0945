"""Verifies a proof file."""

from itertools import pairwise

from spanledger_audit.export.proofs import Proof, ProofEntry
from spanledger_audit.model.controls import Retirement, parse_control
from spanledger_audit.model.integrity import check_parts
from spanledger_audit.model.key_chain import KeyChain
from spanledger_audit.model.leaves import CorruptEntryError, EntryClass, EntryParts, parse_leaf
from spanledger_audit.model.log_state import KeyEntry, LoggedControl
from spanledger_audit.tlog import InvalidProofError, check_inclusion, hash_leaf, peek_checkpoint
from spanledger_audit.verify.verdict import TrustAnchors, Verdict
from spanledger_common.errors import CorruptDataError, InconclusiveError


def check_proof(proof: Proof, trust: TrustAnchors, verdict: Verdict) -> None:
    """Verify `proof` against `trust`, fill in `verdict`, and raise on the first error."""
    note = proof.checkpoint.encode()
    checkpoint = peek_checkpoint(note)
    verdict.origin, verdict.size = checkpoint.origin, checkpoint.size
    if not proof.entries:
        raise CorruptDataError("the proof has no entries")
    for previous_entry, next_entry in (*pairwise(proof.entries), *pairwise(proof.context)):
        if previous_entry.index >= next_entry.index:
            raise CorruptEntryError(next_entry.index, "is out of order")
    for entry in (*proof.entries, *proof.context):
        try:
            check_inclusion(
                entry.hashes, entry.index, checkpoint.size, hash_leaf(entry.leaf), checkpoint.root
            )
        except InvalidProofError as error:
            raise CorruptEntryError(entry.index, f"is not in the signed tree: {error}") from None
        check_parts(entry.to_row())

    key_entries, retirements = _read_context(proof)
    chain = KeyChain(key_entries)
    trust.check_signature(chain, note, verdict)
    for entry in proof.entries:
        _count_entry(entry, retirements, verdict)
    verdict.unchecked += [
        "completeness: a proof shows that these entries are in the log, not that no others belong with them",
        "whether the key has been replaced since, and anything else in the log",
    ]
    if verdict.retired:
        verdict.unchecked.append("whether the retirements were allowed: that needs the whole log")
    if trust.saved_checkpoint and peek_checkpoint(trust.saved_checkpoint).size != checkpoint.size:
        raise InconclusiveError(
            "the proof is valid, but linking it to a checkpoint of another size needs an export"
        )
    saved_checkpoint = trust.verify_saved_checkpoint(chain, checkpoint.size, verdict)
    if saved_checkpoint and saved_checkpoint != checkpoint:
        raise CorruptDataError("the saved checkpoint has the same size as the proof's, but another root")
    if trust.witnesses:
        raise InconclusiveError("a proof carries no cosignatures; check witnesses against an export")


def _read_context(proof: Proof) -> tuple[list[LoggedControl[KeyEntry]], list[Retirement]]:
    key_entries: list[LoggedControl[KeyEntry]] = []
    retirements = []
    for entry in proof.context:
        leaf = parse_leaf(entry.leaf)
        if leaf.entry_class != EntryClass.CONTROL:
            raise CorruptEntryError(entry.index, "is not a control entry")
        control = parse_control(leaf.extra)
        if isinstance(control, Retirement):
            retirements.append(control)
        elif isinstance(control, KeyEntry):
            key_entries.append(LoggedControl(entry.index, leaf.received, control))
    return key_entries, retirements


def _count_entry(entry: ProofEntry, retirements: list[Retirement], verdict: Verdict) -> None:
    """Count `entry` as intact or retired. Raise if it lacks a part that no retirement covers."""
    parse_leaf(entry.leaf)  # raises if the leaf's format is unsupported
    absent_parts = [
        part
        for part, text in ((EntryParts.FACTS, entry.facts), (EntryParts.IDENTITIES, entry.identities))
        if text is None
    ]
    for part in absent_parts:
        if not any(
            retirement.parts & part and retirement.covers_index(entry.index) for retirement in retirements
        ):
            verdict.missing += 1
            raise CorruptEntryError(
                entry.index, f"lacks its {str(part.name).lower()}, and no retirement covers that"
            )
    verdict.retired += bool(absent_parts)
    verdict.intact += not absent_parts
