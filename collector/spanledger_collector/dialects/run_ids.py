"""Reads from a record's attributes which run it names. spanledger_audit.run_membership has the rule."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.fields import KeyResolver
from spanledger_collector.records import Attributes
from spanledger_semconv.attributes import RUN_ID


def declares_run_id(attributes: Attributes) -> bool:
    """Return whether `attributes`, of a record or a resource, has a run id that is not empty."""
    return RUN_ID in attributes and bool(values.parse_text(attributes[RUN_ID]))


class RunIdReader:
    """Reads the records of one `resource`, whose own ids are the defaults for them."""

    def __init__(self, resource: Attributes, key_resolver: KeyResolver) -> None:
        self._session_keys = key_resolver.get_aliases(keys.SESSION)
        self._resource_run_id = values.parse_text(resource.get(RUN_ID)) or ""
        self._resource_session_id = values.parse_text(key_resolver.get_value(resource, keys.SESSION)) or ""

    def read_run_id(self, attributes: Attributes) -> str:
        """Return the declared run id of a record with `attributes`, else its session id, else ""."""
        if (
            run_id := (RUN_ID in attributes and values.parse_text(attributes[RUN_ID]))
            or self._resource_run_id
        ):
            return run_id
        for key in self._session_keys:
            if key in attributes and (session_id := values.parse_text(attributes[key])):
                return session_id
        return self._resource_session_id
