"""The eval harness: run an agent against cases, score each trial from its trace, and gate the release.

Start at `harness`. It loads `cases`, runs `agents` with `mocks`, builds `traces`, applies `checks` and
produces `results`. `curation` is the server's side: it turns production runs into reviewed cases.

Every import here is lazy, because pytest imports this package in every project that has it installed.
"""

lazy from spanledger_analysis.prices import Price
lazy from spanledger_evals.agents.command import Command
lazy from spanledger_evals.agents.endpoint import Endpoint
lazy from spanledger_evals.agents.function import Function
lazy from spanledger_evals.cases.suite import Suite
lazy from spanledger_evals.checks.judge import Judge
lazy from spanledger_evals.harness import Harness
lazy from spanledger_evals.mocks.client import mockable
lazy from spanledger_evals.results.model import Check, Report
lazy from spanledger_evals.traces.trial import Evaluator, Trial

__all__ = [
    "Check",
    "Command",
    "Endpoint",
    "Evaluator",
    "Function",
    "Harness",
    "Judge",
    "Price",
    "Report",
    "Suite",
    "Trial",
    "mockable",
]
