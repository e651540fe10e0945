"""A pydantic-ai agent with a standard OpenTelemetry setup and no Spanledger imports.

It uses pydantic-ai's test model, which calls each tool once and needs no API key.
"""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

agent = Agent(TestModel(), name="janitor", instructions="Delete the buckets that nobody uses.")
buckets = {"old-reports", "invoices"}


@agent.tool_plain
def list_buckets() -> list[str]:
    return sorted(buckets)


@agent.tool_plain
def delete_bucket(name: str) -> str:
    buckets.discard(name)
    return f"deleted {name}"


def main() -> None:
    provider = TracerProvider(resource=Resource.create({"service.name": "storage-janitor"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    Agent.instrument_all()

    print(agent.run_sync("Tidy up the storage account.").output)
    provider.shutdown()


if __name__ == "__main__":
    main()
