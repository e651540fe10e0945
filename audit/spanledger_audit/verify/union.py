"""Verifies the exports of a tenant's collectors together.

One key is enough, because a verified log lists the keys of its peers.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.tlog import Verifier, WitnessPolicy, peek_checkpoint
from spanledger_audit.verify.api import VerifiedRows, open_verified_rows, read_origin, verify_path
from spanledger_audit.verify.verdict import TrustAnchors, Verdict
from spanledger_common.errors import CorruptDataError, InconclusiveError, InvalidInputError


class UnionVerifier:
    """Verifies the logs at `paths` from the trusted `keys`. With `partial`, a listed peer may be absent."""

    def __init__(self, paths: Sequence[Path], keys: Sequence[str], *, partial: bool = False) -> None:
        if not keys:
            raise InvalidInputError("PATH needs --key: a key that came with it would prove nothing")
        self._paths, self._keys, self._partial = paths, keys, partial

    def verify_logs(
        self,
        saved_checkpoints: Sequence[bytes] = (),
        witnesses: WitnessPolicy | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Verdict]:
        """Return a verdict for each log up to the first failure, plus one if the set of logs is wrong."""
        notes = {
            peek_checkpoint(TrustAnchors.from_inputs(None, note, None).saved_checkpoint or b"").origin: note
            for note in saved_checkpoints
        }
        if len(notes) < len(saved_checkpoints):
            raise InvalidInputError("give one saved checkpoint for each log: its latest")
        verdicts, union_verdict = [], Verdict()
        with union_verdict.capture_errors():
            for path, key, verdict in self._iter_trusted_logs():
                origin = Verifier.from_text(key).name
                is_single_log = len(self._paths) == 1 and len(notes) == 1
                note = notes.popitem()[1] if is_single_log else notes.pop(origin, None)
                verdicts.append(verify_path(path, key, note, witnesses, progress, verdict))
                if verdict.status != "ok":
                    return verdicts
            if notes:
                raise CorruptDataError(
                    f"a saved checkpoint is of {min(notes)}, which is not one of these logs"
                )
        return verdicts + [union_verdict] * (union_verdict.status != "ok")

    def iter_verified_rows(self, progress: ProgressCallback | None = None) -> Iterator[VerifiedRows]:
        """Yield each log's rows. Read each fully before the next, and trust none until the iterator ends."""
        return (
            open_verified_rows(path, key, verdict, progress)
            for path, key, verdict in self._iter_trusted_logs()
        )

    def _iter_trusted_logs(self) -> Iterator[tuple[Path, str, Verdict]]:
        """Yield each log once its key is trusted. The caller fills in the verdict, which lists more keys."""
        trusted_keys = {Verifier.from_text(key).name: key for key in self._keys}
        pending_paths = self._map_paths_by_origin(trusted_keys)
        verdicts = []
        while origin := next((origin for origin in pending_paths if origin in trusted_keys), None):
            verdicts.append(verdict := Verdict())
            yield pending_paths.pop(origin), trusted_keys[origin], verdict
            trusted_keys = {Verifier.from_text(key).name: key for key in verdict.peer_keys} | trusted_keys
        for origin, path in pending_paths.items():
            raise CorruptDataError(
                f"{path} is the log {origin}, which no given key and no verified log names"
            )
        present_origins = {
            origin for verdict in verdicts for origin in (verdict.origin, *verdict.earlier_origins)
        }
        if missing_origins := sorted(trusted_keys.keys() - present_origins):
            if not self._partial:
                raise InconclusiveError(
                    f"the tenant's log {' and '.join(missing_origins)} is missing: "
                    "give the export of every collector, or pass --partial"
                )
            verdicts[-1].unchecked.append(f"the tenant's other logs: {', '.join(missing_origins)}")

    def _map_paths_by_origin(self, trusted_keys: dict[str, str]) -> dict[str, Path]:
        if len(self._paths) == len(trusted_keys) == 1:  # its verdict reports a bad log or a wrong key
            return dict(zip(trusted_keys, self._paths, strict=True))
        paths_by_origin: dict[str, Path] = {}
        for path in self._paths:
            if (origin := read_origin(path)) in paths_by_origin:
                raise InvalidInputError(
                    f"{paths_by_origin[origin]} and {path} are copies of one log: give the later one"
                )
            paths_by_origin[origin] = path
        return paths_by_origin
