"""The check that every reader of a stored format makes."""

from spanledger_common.errors import InconclusiveError


def check_format_version(subject: object, version: int, supported_version: int) -> None:
    """Raise InconclusiveError if `version` is above `supported_version`.

    `subject` names the data in the message: a path, or a phrase such as "the audit log".
    """
    if version > supported_version:
        raise InconclusiveError(
            f"{subject} has format version {version}, which is newer than this release supports "
            f"(up to {supported_version}): upgrade Spanledger"
        )
