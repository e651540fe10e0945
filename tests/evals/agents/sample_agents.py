"""Agents for the tests. As a program, it runs `follow_command` and exports by the standard variables."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request

from opentelemetry import trace
lazy from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporters
lazy from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporters
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanledger_evals import mockable


def emit_tool_span(tool, tracer=None):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    (tracer or trace.get_tracer("tests")).start_span("tool", attributes=attributes).end()


def follow_command(request):
    command, _, argument = request["messages"][-1]["content"].partition(" ")
    print("log output", file=sys.stderr if __name__ == "__main__" else sys.stdout)
    emit_tool_span(request["case_id"])
    if command == "raise":
        raise ValueError("requested failure")
    if command == "die":
        os._exit(7)
    if command == "hang":
        tool_process = subprocess.Popen(["sleep", "60"], start_new_session=True)
        with open(argument, "w") as file:  # noqa: PTH123
            file.write(f"{os.getpid()} {tool_process.pid}")
        time.sleep(60)
    return argument


def create_exporting_provider():
    exporters = grpc_exporters if os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] == "grpc" else http_exporters
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    return provider


_private_providers = []


async def use_private_provider(request):
    _private_providers[:] = _private_providers or [create_exporting_provider()]
    await asyncio.sleep(0)
    emit_tool_span(request["case_id"], _private_providers[0].get_tracer("tests"))
    return {"answer": 1}


@mockable
def get_weather(city):
    return os.environ.get("TEST_WEATHER", "rain")


def describe_weather(request):
    """Call a tool and the model. Like many real agents, it catches every error."""
    try:
        weather = get_weather(request["messages"][-1]["content"])
        question = f"{os.environ.get('TEST_PROMPT', 'Describe')} {weather}"
        body = {
            "model": "m",
            "temperature": 0,
            "stream": True,
            "messages": [{"role": "user", "content": question}],
        }
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()
        ) as reply:
            return json.loads(reply.readline().removeprefix(b"data: "))["choices"][0]["delta"]["content"]
    except Exception as error:
        return f"sorry: {error}"


if __name__ == "__main__":
    trace.set_tracer_provider(create_exporting_provider())
    print(follow_command(json.load(sys.stdin)))
