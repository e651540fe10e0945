"""The only imports of Spanledger's internals in the surface tests.

When a module moves or an attribute is renamed, update this file and leave surface/ unchanged.
"""

import typing

from spanledger_analysis.alerts.rules import Rule
from spanledger_audit.events import Facts, Identities
from spanledger_cli.main import root_command
from spanledger_common.errors import InvalidInputError
from spanledger_server.operations import discover_operations
from spanledger_server.settings import Settings, load_settings

ROOT_COMMAND = root_command
SETTINGS_TYPE = Settings
SETTINGS_ERROR_TYPE = InvalidInputError
ALERT_RULE_TYPE = Rule
EVENT_BODY_TYPES = (Facts, Identities)


class OperationTypes(typing.NamedTuple):
    roles: list[str]
    request_type: type
    response_type: type


def get_operation_types():
    """Return the types of each operation that the HTTP API serves, by operation name."""
    return {
        name: OperationTypes(
            [role.value for role in operation.roles], operation.arguments_type, operation.row_type
        )
        for name, operation in discover_operations().items()
        if operation.roles
    }


def load_settings_from_environment():
    return load_settings(None, {})
