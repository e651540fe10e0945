"""The exception hierarchy. A message is one line that names the cause and can be shown to a user."""

from typing import override


class SpanledgerError(Exception):
    """Base class of expected errors. `exit_code` is the command's exit code."""

    exit_code = 1

    @override
    def __reduce__(self) -> tuple[object, ...]:
        # A worker process pickles its errors. By default, unpickling passes `args` to `__init__`, which fails
        # for a subclass that builds its message from other parameters.
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_type: type[SpanledgerError], args: tuple[object, ...]) -> SpanledgerError:
    return error_type.__new__(error_type, *args)


class RefusedError(SpanledgerError):
    """The request is well formed, but the current state does not allow it."""


class UnauthenticatedError(RefusedError):
    """The credential is missing, unknown, expired or revoked."""


class ForbiddenError(RefusedError):
    """The credential is valid, but lacks the required role or tenant."""


class UnavailableError(SpanledgerError):
    """A transient error: the same request may succeed later."""


class CorruptDataError(SpanledgerError):
    """Stored data or a proof is malformed or fails an integrity check."""


class InvalidInputError(SpanledgerError):
    """The input is invalid, so a retry cannot succeed."""

    exit_code = 2


class TooLargeError(InvalidInputError):
    """The input exceeds a documented limit."""


class NotFoundError(InvalidInputError):
    """The input names something that does not exist."""


class InconclusiveError(SpanledgerError):
    """No verdict is possible, as with a format version newer than this program."""

    exit_code = 3
