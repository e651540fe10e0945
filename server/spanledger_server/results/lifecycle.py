"""Results of erasure, retirement, cosigning and backup. Commands import this, so keep its imports light."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from spanledger_audit.model.leaves import EntryParts
lazy from spanledger_audit.retention.erasure import LogErasureResult


def nanoseconds_to_datetime(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC)


def list_part_names(parts: int) -> list[str]:
    """Return the lower-case names of the `EntryParts` flags in `parts`."""
    return [str(part.name).lower() for part in EntryParts(parts)]


class ExternalCopy(Struct):
    kind: Annotated[str, Meta(description="`export` or `backup`.")]
    destination: str
    made: datetime


class ErasureReceipt(Struct, kw_only=True):
    """What an erasure deleted, or would delete. It names no run or person, so it can be kept."""

    refused: Annotated[bool, Meta(description="Legal holds cover everything to erase.")] = False
    records: Annotated[int, Meta(description="Number of audit records.")] = 0
    vault: Annotated[int, Meta(description="Number of vault items.")] = 0
    notes: Annotated[int, Meta(description="Number of other entries that named the run or the person.")] = 0
    rows: Annotated[
        int | None, Meta(description="Number of the run's ClickHouse rows, if they could be counted.")
    ] = None
    tokens: Annotated[
        list[str], Meta(description="Tokens that were revoked and had their subject removed.")
    ] = []
    candidates: Annotated[int, Meta(description="Number of eval case candidates.")] = 0
    cases: Annotated[
        list[str],
        Meta(description="Approved cases, which may exist as files. Their ids do not identify the run."),
    ] = []
    held: Annotated[int, Meta(description="Number of records kept under legal holds.")] = 0
    holds: Annotated[list[int], Meta(description="Ids of those holds.")] = []
    entries: Annotated[
        list[int], Meta(description="Indexes of the control entries that record the erasure.")
    ] = []
    copies: Annotated[
        list[ExternalCopy], Meta(description="Exports and backups that may still have the data.")
    ] = []
    identifiers: Annotated[
        int, Meta(description="Number of the person's other identifiers that were erased.")
    ] = 0
    remaining: Annotated[
        list[str], Meta(description="What remains of the person, besides `held` and `copies`.")
    ] = []

    def merge_log_receipt(self, result: LogErasureResult) -> None:
        """Add the counts, entries and copies of `result`, and replace the holds with its holds."""
        self.records += result.records
        self.vault += result.vault
        self.notes += result.notes
        self.held, self.holds = result.held, result.holds
        self.entries += result.entries
        copies = (
            ExternalCopy(copy.kind, copy.destination, nanoseconds_to_datetime(copy.made))
            for copy in result.copies
        )
        self.copies += [copy for copy in copies if copy not in self.copies]


class RetirementResult(Struct, kw_only=True):
    """What a retirement deleted, or would delete."""

    records: Annotated[int, Meta(description="Number of audit records.")]
    vault: Annotated[int, Meta(description="Number of vault items.")]
    held: Annotated[int, Meta(description="Number of records kept under legal holds.")]
    entries: Annotated[list[int], Meta(description="Indexes of the control entries that record it.")]
    spans_before: Annotated[
        datetime,
        Meta(description="Earlier rows are deleted from ClickHouse, unless held or retained longer."),
    ]
    summaries_before: datetime
    suspension: Annotated[
        str,
        Meta(description="Why scheduled retirement was suspended. A manual retirement confirms the clock."),
    ]


class WitnessStatus(Struct):
    name: str
    cosigned_size: int = 0
    behind: Annotated[int, Meta(description="Number of entries not yet cosigned.")] = 0
    cosigned_at: Annotated[datetime | None, Meta(description="By the witness's clock.")] = None
    last_error: Annotated[str, Meta(description="The error of this process's last attempt, if any.")] = field(
        name="trouble", default=""
    )


class BackupManifest(Struct):
    """When a backup was made, and how many log entries it has."""

    made: datetime
    entries: dict[str, int]  # count by tenant
