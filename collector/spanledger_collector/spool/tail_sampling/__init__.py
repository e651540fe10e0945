"""Keeps unsampled spans on disk, so that a later keep decision for their run can still store (rescue) them.

Start at `buffer`. `index` and schema.sql are its SQLite index, and `decision_feed` shares keep decisions with
peers. A keep decision is recorded as a mark on the key of a trace or run.
"""

from spanledger_collector.spool.tail_sampling.buffer import SamplingCounts, TailSamplingBuffer
from spanledger_collector.spool.tail_sampling.decision_feed import KeepDecisionBatch, build_keep_decision_rows

__all__ = ["KeepDecisionBatch", "SamplingCounts", "TailSamplingBuffer", "build_keep_decision_rows"]
