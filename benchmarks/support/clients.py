"""OTLP clients that send pre-encoded requests from several threads."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

from spanledger_collector.otlp.decode import OtlpRequest

_EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_RETRYABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
_EXPORT_TIMEOUT_SECONDS = 60
_MAX_ATTEMPTS = 100
_RETRY_DELAY_SECONDS = 0.1


def create_http_client(url: str, token: str = "") -> httpx.Client:
    """Create a client for plain HTTP on loopback.

    It does not load CA certificates, which would take longer than most requests.
    """
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, verify=False, timeout=600)


def send_grpc(address: str, payloads: Iterable[bytes], client_count: int, token: str = "") -> list[float]:
    """Export the trace `payloads`, retrying as an SDK would, and return each one's latency in seconds."""
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_EXPORT_METHOD)

        def send_payload(payload: bytes) -> float:
            start_time = time.perf_counter()
            for _ in range(_MAX_ATTEMPTS):
                try:
                    export(payload, _EXPORT_TIMEOUT_SECONDS, metadata, wait_for_ready=True)
                    return time.perf_counter() - start_time
                except grpc.RpcError as error:
                    if error.code() not in _RETRYABLE_CODES:
                        raise
                    time.sleep(_RETRY_DELAY_SECONDS)
            raise RuntimeError(f"{address} rejected a request in all {_MAX_ATTEMPTS} attempts")

        with ThreadPoolExecutor(client_count) as pool:
            return list(pool.map(send_payload, payloads))


def post_http(url: str, requests: Iterable[OtlpRequest], client_count: int) -> None:
    """Export `requests`, of any signal and encoding, over OTLP/HTTP. Retry those that get status 503."""
    with create_http_client(url) as client, ThreadPoolExecutor(client_count) as pool:

        def post_request(request: OtlpRequest) -> None:
            path, headers = f"/v1/{request.signal}", {"content-type": request.encoding.value}
            for _ in range(_MAX_ATTEMPTS):
                response = client.post(path, content=request.payload, headers=headers)
                if response.status_code != 503:
                    break
                time.sleep(_RETRY_DELAY_SECONDS)
            response.raise_for_status()

        list(pool.map(post_request, requests))
