"""At-least-once delivery of audit events from an agent to the collector.

An event passes through these modules in order:

- `sequencer`: assigns its id and sequence number.
- `event`: encodes it.
- `queues`: stores it, in memory or on disk.
- `sender`: exports it in the background, and deletes it once the collector has acknowledged it.
"""
