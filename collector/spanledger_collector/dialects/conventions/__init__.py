"""Dialects for conventions that any emitter may follow. Start at genai.py, whose rules the others reuse.

All of them apply to every emitter. Where two match a record, the earlier in CONVENTIONS takes precedence.
"""

from spanledger_collector.dialects.conventions import (
    agt,
    genai,
    langfuse,
    mcp,
    mlflow,
    openinference,
    openllmetry,
    vercel,
)

CONVENTIONS = (
    genai.DIALECT,
    openinference.DIALECT,
    openllmetry.DIALECT,
    vercel.DIALECT,
    mcp.DIALECT,
    langfuse.DIALECT,
    mlflow.DIALECT,
    agt.DIALECT,
    genai.FALLBACK_DIALECT,
)
