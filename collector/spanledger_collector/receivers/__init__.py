"""The OTLP transports. Start at `grpc` or `http`.

Each authenticates the sender, reads the payload within the memory limits, awaits
`IngestService.submit_request`, and encodes the outcome with `replies`.
"""
