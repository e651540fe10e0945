// Node's OTLP/gRPC exporters never retry, and accept no channel options. This wrapper retries a batch while
// the collector is restarting or overloaded. Spanledger deduplicates resent batches.
//
//   new BatchSpanProcessor({ exporter: retrying(new OTLPTraceExporter()) })
//
// It also works with a log exporter.

const RETRY_CODES = new Set([1, 4, 14]); // CANCELLED, DEADLINE_EXCEEDED and UNAVAILABLE
const RETRY_DELAY_MILLIS = 1000;

// Retries each batch for up to `timeoutMillis`. The default is below a batch processor's 30-second export timeout.
function retrying(exporter, timeoutMillis = 25000) {
  return {
    export(batch, done) {
      const deadline = Date.now() + timeoutMillis;
      const sendBatch = () =>
        exporter.export(batch, (result) => {
          const delay = RETRY_DELAY_MILLIS * (0.5 + Math.random()); // jitter, so that senders do not retry together
          if (RETRY_CODES.has(result.error?.code) && Date.now() + delay < deadline) setTimeout(sendBatch, delay);
          else done(result);
        });
      sendBatch();
    },
    forceFlush: () => exporter.forceFlush(),
    shutdown: () => exporter.shutdown(),
  };
}

module.exports = { retrying };
