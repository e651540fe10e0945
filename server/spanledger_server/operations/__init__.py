"""Everything that a command or an API client can request. An operation is one generator function:

    @operation("tenant.list", Role.OPERATOR)
    def list_tenants(call: OperationCall[ReaderContext], arguments: Arguments) -> Iterator[Tenant]:
        '''List the tenants.'''

The API serves every operation in this package that has a role. The annotations are its schema, and the
docstring and the fields' `Meta(description=...)` are its public documentation: run `make docs` after changing
them. The context type decides where a local command runs it:

- ReaderContext: in the command's process, without a lock.
- WriterContext: in the server if one is running, or else in the command's process under the write lock.
- ServerContext: in the server. If none is running, its `offline_handler` runs with a ReaderContext.

Commands import these modules too, so heavy imports are lazy.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, get_args, get_type_hints

from msgspec import Meta, Struct, to_builtins

from spanledger_common.errors import NotFoundError, RefusedError
from spanledger_server.auth.roles import DEFAULT_TENANT, Caller, Role
from spanledger_server.contexts import ReaderContext
lazy from spanledger_collector.privacy import compute_pseudonym
lazy from spanledger_server.settings import Settings, TenantSettings

MAX_ARGUMENT_BYTES = 1 << 20

AwareDatetime = Annotated[datetime, Meta(tz=True)]
WaitForSummaries = Annotated[bool, Meta(description="Wait until summaries cover all acknowledged requests.")]


class OperationArguments(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The arguments that every operation accepts."""

    tenant: Annotated[str | None, Meta(description="Defaults to the token's tenant.")] = None


class PeriodArguments(OperationArguments, kw_only=True):
    start: Annotated[AwareDatetime | None, Meta(description="Inclusive.")] = None
    end: Annotated[AwareDatetime | None, Meta(description="Exclusive.")] = None

    def __post_init__(self) -> None:
        if self.start and self.end and self.start >= self.end:
            raise ValueError(f"the period is empty: end ({self.end}) must be after start ({self.start})")


type SizeLimitGetter = Callable[[Settings], int]
type ProgressCallback = Callable[[int, int], None]  # (completed, total)


def ignore_progress(completed: int, total: int) -> None:
    pass


class OperationCall[Context: ReaderContext](Struct, frozen=True):
    """One authorized call of an operation."""

    context: Context
    caller: Caller
    explicit_tenant: str | None  # the token's tenant, or else the one in the arguments
    progress: ProgressCallback

    @property
    def tenant(self) -> str:
        return self.explicit_tenant or DEFAULT_TENANT

    def get_tenant_settings(self) -> TenantSettings:
        return self.context.get_settings().get_tenant_settings(self.tenant)

    def record_access(self, kind: str, arguments: OperationArguments, run: str = "") -> None:
        """Record a token's read in the log. Call this first, so that a read that cannot be logged fails."""
        if self.caller.is_local:
            return  # a local user can read the log's file anyway
        logged_arguments = to_builtins(arguments)
        if "actor" in logged_arguments:  # erasing a person does not reach the text of this entry
            logged_arguments["actor"] = self.compute_pseudonym(logged_arguments["actor"])
        details = {"token_id": self.caller.token_id, "arguments": logged_arguments}
        self.context.get_access_log(self.tenant).record_access(kind, details, by=self.caller.subject, run=run)

    def compute_pseudonym(self, identity: str) -> str:
        return compute_pseudonym(self.context.logs.load_secrets(self.tenant), identity)


type Handler[Context: ReaderContext, A, R] = Callable[[OperationCall[Context], A], Iterator[R]]


@dataclass(frozen=True)
class Operation[A: OperationArguments, R]:
    """A handler and its declaration: see `operation`."""

    name: str
    roles: tuple[Role, ...]
    is_mutating: bool
    creates_data_dir: bool
    get_max_argument_bytes: SizeLimitGetter
    handler: Handler[Any, A, R]
    offline_handler: Handler[ReaderContext, A, Any] | None

    @property
    def summary(self) -> str:
        """The first line of the handler's docstring."""
        return (inspect.getdoc(self.handler) or "").partition("\n")[0]

    @property
    def description(self) -> str:
        """The rest of the handler's docstring, which may be empty."""
        return (inspect.getdoc(self.handler) or "").partition("\n")[2].strip()

    @cached_property
    def context_type(self) -> type[ReaderContext]:
        hint: type[ReaderContext] = get_args(get_type_hints(self.handler)["call"])[0]
        return hint

    @cached_property
    def arguments_type(self) -> type[A]:
        hint: type[A] = get_type_hints(self.handler)["arguments"]
        return hint

    @cached_property
    def row_type(self) -> type[R]:
        hint: type[R] = get_args(get_type_hints(self.handler)["return"])[0]
        return hint

    def invoke_handler(
        self,
        context: ReaderContext,
        caller: Caller,
        arguments: A,
        progress: ProgressCallback = ignore_progress,
    ) -> Generator[R]:
        """Check the caller's role and tenant, and yield the handler's rows. Every transport calls this."""
        context.authenticator.authorize_caller(caller, *self.roles, tenant=arguments.tenant)
        call = OperationCall(context, caller, caller.tenant or arguments.tenant, progress)
        if call.explicit_tenant is not None and not context.registry.has_tenant(call.explicit_tenant):
            raise NotFoundError(
                f"there is no tenant {call.explicit_tenant!r}: `spanledger tenant list` shows them"
            )
        handler = self.handler if isinstance(context, self.context_type) else self.offline_handler
        if handler is None:
            raise RefusedError(
                f"no server is running on {context.data_dir.path}: start one with `spanledger serve`"
            )
        yield from handler(call, arguments)


def operation[A: OperationArguments, R](
    name: str,
    *roles: Role,
    is_mutating: bool = False,
    creates_data_dir: bool = False,
    get_max_argument_bytes: SizeLimitGetter = lambda _: MAX_ARGUMENT_BYTES,
    offline_handler: Handler[ReaderContext, Any, Any] | None = None,
) -> Callable[[Handler[Any, A, R]], Operation[A, R]]:
    """Declare an operation that any of `roles` may call. Without roles it is for local commands only.

    Only an operation without roles may take a path on the server's file system as an argument.

    The API accepts an operation that `is_mutating` by POST only. With `creates_data_dir`, a command creates
    the data directory if it is missing. `get_max_argument_bytes` limits the size of the arguments as JSON.
    """
    return lambda handler: Operation(
        name, roles, is_mutating, creates_data_dir, get_max_argument_bytes, handler, offline_handler
    )


def discover_operations() -> dict[str, Operation[Any, Any]]:
    """Import every module of this package, and return its operations by name."""
    modules = [
        importlib.import_module(f"{__name__}.{module_info.name}")
        for module_info in pkgutil.iter_modules(__path__)
    ]
    return {
        value.name: value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Operation)
    }


def discover_api_operations() -> dict[str, Operation[Any, Any]]:
    """Return the operations that the API serves, sorted by name. Those without roles are local only."""
    return {name: value for name, value in sorted(discover_operations().items()) if value.roles}
