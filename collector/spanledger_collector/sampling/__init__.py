"""Adaptive sampling of spans. Start at `sampler`.

`budget` computes a rate for each task family, `sampler` applies it with `threshold`, and `keep_policy`
selects the runs to keep in full. Spans that are not sampled wait in `spool.tail_sampling`.
"""

from spanledger_collector.sampling.settings import SamplingSettings

__all__ = ["SamplingSettings"]
