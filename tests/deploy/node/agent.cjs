// Exports one span over each transport for every line of standard input, and prints which exports failed.
// Arguments: the gRPC address and the HTTP URL.
const readline = require("node:readline");
const { TracerProvider, BatchSpanProcessor } = require("@opentelemetry/sdk-trace");
const { retrying } = require("../../../deploy/node/retrying.cjs");

const [grpcAddress, httpUrl] = process.argv.slice(2);
const urls = { grpc: `http://${grpcAddress}`, proto: `${httpUrl}/v1/traces`, http: `${httpUrl}/v1/traces` };
const timeoutMillis = 30000;

function createExporter(transport) {
  const { OTLPTraceExporter } = require(`@opentelemetry/exporter-trace-otlp-${transport}`);
  return new OTLPTraceExporter({ url: urls[transport], timeoutMillis });
}

const exporters = Object.keys(urls).map((transport) => [transport, createExporter(transport)]);
exporters.push(["grpc-retrying", retrying(createExporter("grpc"))]);
const providers = exporters.map(([name, exporter]) => [
  name,
  new TracerProvider({ spanProcessors: [new BatchSpanProcessor({ exporter })] }),
]);

readline.createInterface({ input: process.stdin }).on("line", async (phase) => {
  const failedTransports = [];
  await Promise.all(
    providers.map(([transport, provider]) => {
      const attributes = { "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": `node-${transport}-${phase}` };
      provider.getTracer("agent").startSpan("execute_tool", { attributes }).end();
      return provider.forceFlush().catch(() => failedTransports.push(transport));
    }),
  );
  console.log(JSON.stringify(failedTransports));
});
