"""The errors for a rejected proof, note or tile."""

from spanledger_common.errors import CorruptDataError


class InvalidProofError(CorruptDataError):
    """The proof's hashes do not produce the expected root."""


class MalformedDataError(CorruptDataError):
    """The bytes do not follow their format."""


class MalformedNoteError(MalformedDataError):
    """A signed note, or the checkpoint in it, does not follow its format."""


class UnknownKeyError(CorruptDataError):
    """The note is well formed, but none of the given keys signed it."""


class InvalidSignatureError(CorruptDataError):
    """A signature has the name and id of a given key, but does not verify under it."""


class QuorumNotMetError(CorruptDataError):
    """Too few of a policy's witnesses cosigned the checkpoint."""


class WitnessConflictError(CorruptDataError):
    """A witness reports a longer or different history of the log. The report is not signed."""
