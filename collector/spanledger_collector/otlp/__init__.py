"""Decodes OTLP payloads into records. Start at `decode`.

`protobuf` and `json` implement the two encodings, `inflate` decompresses, and `files` splits a file into
requests.
"""
