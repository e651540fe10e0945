"""Detects a jump of the system clock.

The log detects one only under a retention policy, but ClickHouse rows also expire without a policy.
"""

from datetime import datetime
from pathlib import Path

from spanledger_audit.model.controls import SECONDS_PER_DAY
from spanledger_audit.retention.retirement import MAX_CLOCK_JUMP_DAYS
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.state_envelope import load_state, save_state
from spanledger_server.tenants import TenantManager


class ClockGuard:
    """Keeps the time of each tenant's last retirement in `state_directory`."""

    def __init__(self, state_directory: Path, registry: AccessRegistry, tenants: TenantManager) -> None:
        self._directory = state_directory / "clock"
        self._registry = registry
        self._tenants = tenants

    def record_time(self, tenant: str, now: datetime) -> None:
        save_state(self._directory / f"{tenant}.json", now)

    def get_suspension_reason(self, tenant: str, now: datetime) -> str | None:
        """Return why scheduled retirement must skip `tenant`, or None if it may run."""
        last_time = load_state(self._directory / f"{tenant}.json", datetime) or next(
            entry.created for entry in self._registry.list_tenants() if entry.name == tenant
        )
        days = (now - last_time).total_seconds() / SECONDS_PER_DAY
        if abs(days) <= MAX_CLOCK_JUMP_DAYS:
            return self._tenants.get_log(tenant).get_suspension_reason()
        return (
            f"automatic retirement is suspended: the clock is {days:+.0f} days from its last reading;"
            " if it is right, confirm it with `spanledger audit retire`"
        )
