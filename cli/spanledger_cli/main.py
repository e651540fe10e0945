"""The entry point: the table of commands, and the mapping from exceptions to messages and exit codes."""

import importlib
import inspect
import io
import os
import signal
import sys
from typing import NoReturn, override

import click

from spanledger_cli.output.terminal import print_notice
from spanledger_common.errors import InvalidInputError, SpanledgerError

# Maps a command name to its "MODULE:FUNCTION" in spanledger_cli.commands (None for a group) and its summary.
# The summaries are here so that `--help` can list the commands without importing them.
COMMANDS: dict[str, tuple[str | None, str]] = {
    "demo": ("demo:run_demo", "Run a demo with an example agent and a simulated fleet."),
    "serve": ("serve:start_server", "Receive OTLP, and serve the console and the API."),
    "console": ("console:print_sign_in_link", "Print a sign-in link for the console."),
    "status": ("status:show_status", "Show what was stored, withheld and rejected."),
    "ingest": ("ingest:ingest_files", "Ingest OTLP files through the same path as the receivers."),
    "sql": ("query:run_query", "Run a SQL query in ClickHouse."),
    "report": ("reports:run_report", "Run a report, such as usage, failures or reliability."),
    "audit": (None, "Read, export and verify the signed audit log."),
    "audit list": ("audit:list_events", "List agents' events in log order."),
    "audit effects": ("evidence:list_effects", "List tool executions, with who ran and approved each."),
    "audit check": ("evidence:check_effects", "Check that every effect was authorised."),
    "audit key": ("audit:print_key", "Print the public key that verifies the log."),
    "audit checkpoint": ("audit:print_checkpoint", "Print the latest signed checkpoint."),
    "audit export": ("proofs:export_log", "Export the log to a directory that others can verify."),
    "audit prove": ("proofs:write_proof", "Write a proof of one event or one run."),
    "audit verify": ("verify:verify_log", "Verify the log, an export or a proof."),
    "eval": (None, "Test an agent against cases, and gate its release."),
    "eval run": ("evals.run:run_suite", "Run an agent against a suite."),
    "eval score": ("evals.run:score_runs", "Score recorded runs against a suite."),
    "eval compare": ("evals.run:compare_results", "Compare saved results with a baseline."),
    "eval baseline": ("evals.run:pin_baseline", "Pin a result as the baseline."),
    "eval results": ("evals.run:list_results", "List the results in the audit log."),
    "eval generate": ("evals.maintenance:generate_cases", "Generate case variants and adversarial cases."),
    "eval agreement": ("evals.maintenance:measure_agreement", "Compare the judge's verdicts with labels."),
    "eval drift": ("evals.maintenance:show_drift", "Show where recordings differ from newer ones."),
    "eval schema": ("evals.maintenance:print_schema", "Print the JSON Schema of a case file."),
    "eval candidate": (None, "Turn production runs into reviewed cases."),
    "eval candidate collect": ("evals.candidates:collect_candidates", "Select production runs for review."),
    "eval candidate list": ("evals.candidates:list_candidates", "List the candidates and their stages."),
    "eval candidate show": ("evals.candidates:show_candidate", "Print a candidate as a case file."),
    "eval candidate reproduce": ("evals.candidates:reproduce_run", "Check that a case reproduces its run."),
    "eval candidate clean": ("evals.candidates:clean_candidate", "Store a case with private data removed."),
    "eval candidate label": ("evals.candidates:label_candidate", "Add checks to a cleaned case."),
    "eval candidate approve": ("evals.candidates:approve_candidate", "Approve a labelled case."),
    "eval candidate reject": ("evals.candidates:reject_candidate", "Remove a candidate from the queue."),
    "eval set": (None, "Manage versioned sets of cases, open or sealed."),
    "eval set create": ("evals.case_sets:create_set", "Create an empty set."),
    "eval set list": ("evals.case_sets:list_sets", "List the sets."),
    "eval set show": ("evals.case_sets:show_set", "List a set's cases and uses."),
    "eval set add": ("evals.case_sets:add_cases", "Add approved cases to a set."),
    "eval set retire": ("evals.case_sets:retire_cases", "Retire cases from a set."),
    "eval set export": ("evals.case_sets:export_set", "Print a version of a set as a case file."),
    "eval set seal": ("evals.case_sets:seal_set", "Set the terms of use of a sealed set."),
    "eval set run": ("evals.case_sets:run_sealed_set", "Run an agent on a sealed set. The server scores it."),
    "eval set expose": ("evals.case_sets:expose_set", "Record that a sealed set was used to develop a fix."),
    "eval canary": ("evals.releases:check_canary", "Compare two versions on production runs."),
    "eval health": ("evals.releases:show_health", "Report how well the evals catch production failures."),
    "eval dismiss": ("evals.releases:dismiss_result", "Record that a FAIL was a false alarm."),
    "run": (None, "Read runs from the audit log."),
    "run list": ("evidence:list_runs", "List runs and their outcomes."),
    "run show": ("evidence:show_run", "Show what one run did, and who authorised it."),
    "failure": (None, "Show why runs failed, and correct the labels."),
    "failure clusters": ("failures:list_clusters", "List groups of similar failures."),
    "failure list": ("failures:list_failures", "List failed runs and their failure classes."),
    "failure show": ("failures:show_failure", "Rank the events at which a run could have been corrected."),
    "failure label": ("failures:label_failure", "Assign failure classes to a failed run."),
    "alert": (None, "Show the alert rules and which are firing."),
    "alert list": ("alerts:list_alerts", "List the rules and their state."),
    "alert check": ("alerts:check_alerts", "Evaluate the rules now."),
    "connect": ("connect:print_agent_settings", "Print the settings that connect an agent to Spanledger."),
    "audit tail": ("tail:tail_feed", "Print the SIEM feed, resuming from a cursor."),
    "audit reveal": ("reveal:reveal_content", "Show vault content, or the identity behind a pseudonym."),
    "audit retire": ("retention:retire_entries", "Delete records whose retention period has expired."),
    "audit erase": ("erase:erase_records", "Erase a run or a person from every store."),
    "audit sweep": ("erase:sweep_erasures", "Reapply the log's erasures to the other stores."),
    "audit hold": ("holds:create_hold", "Put a legal hold on a run, a time range or a tenant."),
    "audit holds": ("holds:list_holds", "List the legal holds."),
    "audit release": ("holds:release_hold", "Release a legal hold."),
    "audit rotate-key": ("signing_keys:rotate_key", "Replace the log's signing key."),
    "audit cosign": ("signing_keys:cosign_checkpoint", "Ask the witnesses to cosign the log now."),
    "retention": (None, "Show and set how long a tenant's data is kept."),
    "retention show": ("retention:show_policy", "Show the retention policy."),
    "retention set": ("retention:set_policy", "Change the retention policy."),
    "backup": ("backup:create_backup", "Back up the audit logs, their secrets, the tokens and the settings."),
    "restore": ("backup:restore_backup", "Restore audit logs from a backup."),
    "tenant": (None, "Manage tenants."),
    "tenant create": ("access:create_tenant", "Create a tenant, with its own log and keys."),
    "tenant list": ("access:list_tenants", "List the tenants."),
    "token": (None, "Manage tokens."),
    "token create": ("access:create_token", "Create a token and print it."),
    "token list": ("access:list_tokens", "List the tokens, and when each was last used."),
    "token revoke": ("access:revoke_token", "Revoke a token."),
    "summaries": (None, "Manage the summary rows that reports read."),
    "summaries rebuild": ("reports:rebuild_summaries", "Recompute every run's summary from the audit log."),
    "clickhouse": (None, "Set up a ClickHouse server, and move data to it."),
    "clickhouse setup": ("clickhouse:set_up_server", "Create the schema and Spanledger's accounts."),
    "clickhouse account": ("clickhouse:create_account", "Create an account that reads one tenant's rows."),
    "clickhouse move": ("clickhouse:move_tables", "Move the embedded engine's rows to the server."),
    "spool": (None, "Manage the on-disk queue of rows for ClickHouse."),
    "spool retry": ("status:retry_spool", "Resend the batches that ClickHouse rejected."),
}

# Added to commands that use no data directory, so that a script can pass --data-dir to every command.
_UNUSED_DATA_DIR = click.Option(["--data-dir"], expose_value=False, hidden=True)


class LazyGroup(click.Group):
    """The entries of COMMANDS under `prefix`. A command's module is imported only when it is requested."""

    prefix = ""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (name.removeprefix(self.prefix) for name in COMMANDS if name.startswith(self.prefix))
        return [name for name in names if " " not in name]

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        target, summary = COMMANDS[self.prefix + cmd_name]
        if target is None:
            group = LazyGroup(cmd_name, help=summary)
            group.prefix = f"{self.prefix}{cmd_name} "
            return group
        module_name, function_name = target.split(":")
        module = importlib.import_module(f"spanledger_cli.commands.{module_name}")
        command: click.Command = getattr(module, function_name)
        command.help = f"{summary}\n\n{inspect.getdoc(command.callback) or ''}"
        if not any("--data-dir" in parameter.opts for parameter in command.params):
            command.params.append(_UNUSED_DATA_DIR)
        return command

    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # click suggests only commands that are already loaded
            raise click.NoSuchCommand(args[0], possibilities=self.list_commands(ctx), ctx=ctx) from None

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, COMMANDS[self.prefix + name][1]) for name in self.list_commands(ctx)])


@click.group(
    "spanledger",
    cls=LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="spanledger")
def root_command() -> None:
    """An OpenTelemetry collector and signed audit store for AI agents."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode an agent's text
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_run_command())


def _run_command() -> int:
    """Run the command in `sys.argv` and return its exit code. An expected error is printed as one line."""
    try:
        try:
            with root_command.make_context("spanledger", sys.argv[1:]) as context:
                root_command.invoke(context)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except SpanledgerError as error:
        print_notice(f"error: {error}")
        return error.exit_code
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout, or the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print_notice(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return InvalidInputError.exit_code
    except KeyboardInterrupt, click.Abort:
        return 128 + signal.SIGINT
    return 0
