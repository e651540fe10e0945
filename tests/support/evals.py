"""Cases, traces and fake model servers for the eval harness's tests."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

import msgspec

from spanledger_evals import Harness, Report, Suite
from spanledger_evals.cases.model import Case
from spanledger_evals.results.model import CaseResult, TrialResult
from spanledger_evals.results.summary import summarize_cases
from spanledger_evals.traces.trial import ToolCall, Trace


def make_case(case_id="one", prompt="hello", **fields):
    return {"caseId": case_id, "inputConversation": [{"role": "user", "content": prompt}], **fields}


def make_suite(*cases, **fields):
    return Suite("suite", tuple(msgspec.convert(case, Case) for case in cases), **fields)


def write_suite(directory, *cases, **fields):
    path = directory / "suite.json"
    path.write_text(json.dumps({"cases": cases, **fields}))
    return path


def make_tool_call(name, status="ok", **arguments):
    return ToolCall(name, status, arguments)


def make_expected_call(name, order="ANY", **params):
    return {"toolName": name, "order": order, "expectedParams": params}


def score_trial(case, *calls, tools=None, harness=None, **trace):
    """Score one trial of `case`. `harness` has options for Harness, and `trace` has fields of Trace."""
    case_harness = Harness(make_suite(case, tools=tools or {}), **harness or {})
    return (
        case_harness.score_traces([Trace(calls=list(calls), **{"answer": "done"} | trace)]).cases[0].trials[0]
    )


def format_reasons(trial):
    return " | ".join(trial.get_failure_reasons())


def make_report(pass_counts, trials=4, **fields):
    """Return a report with one case for each of `pass_counts`, before the gate is applied."""
    cases = [
        CaseResult(
            f"c{index}",
            "same",
            [TrialResult("pass" if n < pass_count else "fail", 0.0) for n in range(trials)],
            **fields,
        )
        for index, pass_count in enumerate(pass_counts)
    ]
    return Report(
        id="id",
        suite="suite",
        agent="agent",
        started=datetime.now(UTC),
        duration_ms=1.0,
        verdict="INCONCLUSIVE",
        reasons=[],
        summary=summarize_cases(cases),
        cases=cases,
    )


def make_completion(content, model="snapshot-1"):
    text = content if isinstance(content, str) else json.dumps(content)
    return {"model": model, "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}


@contextmanager
def run_json_server(handle_request):
    """Serve `handle_request(body, headers)`, which returns JSON data or (status, data). Yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = handle_request(
                json.loads(self.rfile.read(int(self.headers["content-length"]))), self.headers
            )
            status, body = reply if isinstance(reply, tuple) else (200, reply)
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        @override
        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
