"""A client of the C2SP tlog-witness protocol."""

import time
from http import HTTPStatus

import httpx

from spanledger_audit.tlog.checkpoint import peek_checkpoint
from spanledger_audit.tlog.errors import (
    InvalidSignatureError,
    MalformedNoteError,
    UnknownKeyError,
    WitnessConflictError,
)
from spanledger_audit.tlog.keys import Verifier
from spanledger_audit.tlog.merkle import HashReader, prove_consistency
from spanledger_audit.tlog.note import open_note, split_note
from spanledger_audit.tlog.text import parse_decimal, to_base64
from spanledger_common.errors import InvalidInputError, RefusedError, SpanledgerError, UnavailableError

DEFAULT_TIMEOUT_SECONDS = 10.0
MAX_REPLY_BYTES = 1 << 16
MAX_ATTEMPTS = 3


def request_cosignature(
    url: str,
    verifier: Verifier,
    note: bytes,
    reader: HashReader,
    old_size: int = 0,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> bytes:
    """Ask the witness at `url` to cosign the checkpoint `note`, and return its verified signature line.

    The call blocks. `old_size` is the size that the witness last cosigned; a wrong value costs one more
    request. Raises UnavailableError if a retry may succeed, RefusedError if the witness is not configured for
    this log or key, and WitnessConflictError if it has seen a different history.
    """
    size = peek_checkpoint(note).size
    old_size = min(old_size, size)
    witness_label = f"the witness {verifier.name}"
    with httpx.Client(timeout=timeout) as client:
        for _ in range(MAX_ATTEMPTS):
            lines = [f"old {old_size}", *map(to_base64, prove_consistency(old_size, size, reader))]
            status, reply = _post_checkpoint(
                client, url, "\n".join(lines).encode() + b"\n\n" + note, timeout, witness_label
            )
            if status == HTTPStatus.OK:
                return _verify_cosignature(note, reply, verifier, witness_label)
            if status != HTTPStatus.CONFLICT:
                raise _make_status_error(status, witness_label)
            witness_size = _parse_witness_size(reply, witness_label)
            if witness_size > size:
                raise WitnessConflictError(
                    f"{witness_label} has seen {witness_size} entries of this log, which now has {size}"
                )
            if (
                witness_size == old_size
            ):  # how version 1.0 of the protocol reports another root at the same size
                raise _make_status_error(HTTPStatus.UNPROCESSABLE_ENTITY, witness_label)
            old_size = witness_size
    raise UnavailableError(
        f"{witness_label} reported another size of this log on each of {MAX_ATTEMPTS} attempts"
    )


def _post_checkpoint(
    client: httpx.Client, url: str, body: bytes, timeout: float, witness_label: str
) -> tuple[int, bytes]:
    deadline = time.monotonic() + timeout
    reply = b""
    try:
        # Raw bytes, so that the limit also bounds a compressed reply.
        with client.stream(
            "POST", f"{url.rstrip('/')}/add-checkpoint", content=body, headers={"accept-encoding": "identity"}
        ) as response:
            for chunk in response.iter_raw():
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    raise UnavailableError(
                        f"{witness_label} sent a reply of more than {MAX_REPLY_BYTES} bytes"
                    )
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply is too slow")
            return response.status_code, reply
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InvalidInputError(f"the URL of {witness_label} cannot be used: {error}") from None
    except httpx.TimeoutException:
        raise UnavailableError(f"{witness_label} did not answer within {timeout:g} seconds") from None
    except httpx.HTTPError as error:
        raise UnavailableError(f"{witness_label} cannot be reached: {error}") from None


def _verify_cosignature(note: bytes, reply: bytes, verifier: Verifier, witness_label: str) -> bytes:
    text, _ = split_note(note)
    try:
        cosigned = open_note(f"{text}\n".encode() + reply, [verifier])
    except (MalformedNoteError, UnknownKeyError, InvalidSignatureError) as error:
        raise RefusedError(f"{witness_label} returned no valid cosignature: {error}") from None
    if cosigned.text != text:
        raise RefusedError(f"{witness_label} cosigned a text other than the checkpoint")
    return cosigned.verified[0].signature.to_line().encode()


def _parse_witness_size(reply: bytes, witness_label: str) -> int:
    try:
        return parse_decimal(reply.decode().removesuffix("\n"))
    except ValueError:
        raise UnavailableError(f"{witness_label} reported a conflict without a size") from None


def _make_status_error(status: int, witness_label: str) -> SpanledgerError:
    if status == HTTPStatus.NOT_FOUND:
        return RefusedError(
            f"{witness_label} does not know this log: give its operator the verifier key, or check the URL"
        )
    if status == HTTPStatus.FORBIDDEN:
        return RefusedError(
            f"{witness_label} does not trust this log's key: give its operator the current verifier key"
        )
    if status == HTTPStatus.UNPROCESSABLE_ENTITY:
        return WitnessConflictError(
            f"{witness_label} has seen a history of this log that the checkpoint does not extend"
        )
    is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    return (UnavailableError if is_transient else RefusedError)(
        f"{witness_label} answered with HTTP status {status}"
    )
