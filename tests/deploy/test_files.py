"""Checks deploy/ with the tools that need no container engine. A test is skipped if its tool is missing."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

from spanledger_server.settings import load_settings
from spanledger_storage import ClickHouse
from tests.support.otlp import make_chat_span, make_span, make_tool_span, make_traces
from tests.support.stored import query_server

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def run_tool(name, *arguments, check=True):
    path = shutil.which(name, path=f"{ROOT / '.peers/deploy/bin'}{os.pathsep}{os.environ['PATH']}")
    if not path:
        pytest.skip(f"needs {name}")
    result = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def load_checked_settings(variables, monkeypatch, path=None):
    """Load settings with `variables` set, and check that each applies: a misspelled one would be ignored."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings(path, {})
    for name, value in variables.items():
        _, table, key = name.lower().split("_", 2)
        assert getattr(getattr(settings, table), key) == value
    return settings


def test_dockerfile_uses_non_root_user_and_includes_every_package(monkeypatch):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.MULTILINE) == ["10001:10001"]
    listen = load_checked_settings(
        dict(re.findall(r"(SPANLEDGER_LISTEN_\w+)=(\S+)", dockerfile)), monkeypatch
    ).listen
    exposed_ports = re.search("EXPOSE (.*)", dockerfile)[1].split()
    assert [listen.grpc, listen.http, listen.console] == [f"0.0.0.0:{port}" for port in exposed_ports]
    included_paths = re.findall("^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    assert {package.parent.name for package in ROOT.glob("*/spanledger_*")} < set(included_paths)
    assert all((ROOT / name).exists() for name in included_paths)


def test_compose_requires_generated_passwords(tmp_path, monkeypatch):
    directory = shutil.copytree(
        DEPLOY / "compose", tmp_path / "compose", ignore=shutil.ignore_patterns(".env")
    )
    config_command = ("docker-compose", "--file", directory / "compose.yaml", "config", "--format", "json")
    assert "run ./make-env" in run_tool(*config_command, check=False).stderr
    subprocess.run([directory / "make-env"], check=True)
    assert subprocess.run([directory / "make-env"], capture_output=True).returncode != 0
    passwords = dict(line.split("=") for line in (directory / ".env").read_text().split())
    assert (len(set(passwords.values())), (directory / ".env").stat().st_mode & 0o777) == (4, 0o600)

    services = json.loads(run_tool(*config_command).stdout)["services"]
    for service in services.values():
        assert {value for name, value in service["environment"].items() if "PASSWORD" in name} <= {
            *passwords.values()
        }
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(
            Path(volume["source"]).exists()
            for volume in service.get("volumes", ())
            if volume["type"] == "bind"
        )
    for name in ("spanledger", "grafana"):
        assert passwords["CLICKHOUSE_ADMIN_PASSWORD"] not in services[name]["environment"].values()
    settings = load_checked_settings(services["spanledger"]["environment"], monkeypatch).clickhouse
    (datasource,) = yaml.safe_load(
        (directory / "grafana/provisioning/datasources/spanledger.yaml").read_text()
    )["datasources"]
    assert datasource["jsonData"]["username"] == settings.sql_user
    assert datasource["jsonData"]["defaultDatabase"] == ClickHouse(tmp_path, settings).database
    assert (
        services["grafana"]["environment"][datasource["secureJsonData"]["password"][1:]]
        == settings.sql_password
    )


def test_kubernetes_manifests_match_schemas_and_settings(server, monkeypatch):
    schemas = pytest.importorskip("kubernetes_validate")
    directory = DEPLOY / "kubernetes"
    resources = [
        resource
        for name in yaml.safe_load((directory / "kustomization.yaml").read_text())["resources"]
        for resource in yaml.safe_load_all((directory / name).read_text())
    ]
    for resource in resources:
        schemas.validate(resource, "1.34", strict=True)
    (container,) = resources[-1]["spec"]["template"]["spec"]["containers"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert server.client.get(container[probe]["httpGet"]["path"]).text == "ok\n"
    mount_paths = {mount["mountPath"] for mount in container["volumeMounts"]}
    own_url_variable = container["env"][-1]
    settings = load_checked_settings(
        {own_url_variable["name"]: own_url_variable["value"].replace("$(POD)", "spanledger-1")},
        monkeypatch,
        directory / "spanledger.toml",
    )
    assert len(settings.collectors.urls) == resources[-1]["spec"]["replicas"]
    assert {
        str(Path(path).parent) for path in (settings.tls.key, settings.collectors.secret_file)
    } < mount_paths


def test_documented_certificate_names_match_every_peer_url():
    table_cells = re.findall(
        r"^\| (`.*spanledger-pods`) \|", (ROOT / "docs/deploy.md").read_text(), re.MULTILINE
    )
    authority, client_context, server_context = (
        trustme.CA(),
        ssl.create_default_context(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    authority.configure_trust(client_context)
    authority.issue_cert(*re.findall("`(.*?)`", " ".join(table_cells))).configure_cert(server_context)
    for url in tomllib.loads((DEPLOY / "kubernetes/spanledger.toml").read_text())["collectors"]["urls"]:
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = client_context.wrap_bio(to_client, to_server, server_hostname=urlsplit(url).hostname)
        for connection in (client, server_context.wrap_bio(to_server, to_client, server_side=True)):
            with suppress(ssl.SSLWantReadError):
                connection.do_handshake()
        client.do_handshake()


def test_kustomize_mounts_settings_config_map():
    resources_by_kind = {
        resource["kind"]: resource
        for resource in yaml.safe_load_all(run_tool("kubectl", "kustomize", DEPLOY / "kubernetes").stdout)
    }
    volumes = resources_by_kind["StatefulSet"]["spec"]["template"]["spec"]["volumes"]
    assert {
        "name": "settings",
        "configMap": {"name": resources_by_kind["ConfigMap"]["metadata"]["name"]},
    } in volumes


def test_systemd_unit_passes_verification(tmp_path):
    unit = tmp_path / "spanledger.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/spanledger/bin", str(Path(sys.executable).parent)))
    result = run_tool("systemd-analyze", "verify", unit)
    assert unit.name not in result.stderr  # an unknown key causes only a warning
    subprocess.run([*shlex.split(re.search("ExecStart=(.*)", unit.read_text())[1]), "--help"], check=True)


def test_otel_collector_config_forwards_all_through_persistent_queue():
    config = yaml.safe_load((DEPLOY / "otel-collector/config.yaml").read_text())
    assert {name.partition("/")[0] for name in config["service"]["pipelines"]} == {"traces", "logs"}
    for pipeline in config["service"]["pipelines"].values():
        assert pipeline["processors"] == ["memory_limiter"]
        assert all(name in config[kind] for kind, names in pipeline.items() for name in names)
        storage = config["exporters"][pipeline["exporters"][0]]["sending_queue"]["storage"]
        assert storage in config["service"]["extensions"]
        assert config["extensions"][storage]["fsync"]


def test_prometheus_alerts_use_served_metrics_and_are_documented(server):
    served_metrics = set(re.findall(r"# TYPE (\w+)", server.client.get("/metrics").text))
    assert {name for rule in RULES for name in re.findall(r"spanledger_\w+", rule["expr"])} <= served_metrics
    documented_alerts = re.findall(
        r"^\| `(Spanledger\w+)`", (ROOT / "docs/operations.md").read_text(), re.MULTILINE
    )
    assert documented_alerts == [rule["alert"] for rule in RULES]


def test_prometheus_alert_fires_only_after_its_condition_starts(tmp_path):
    def make_step_series(before, after):
        """Return a promtool series that is `before` for an hour, and then `after`."""
        return f"{before}x59 {after}x30"

    zero_series = dict.fromkeys(
        re.findall(r"spanledger_(\w+)", " ".join(rule["expr"] for rule in RULES)), "0x90"
    )
    healthy_series = zero_series | {
        "requests_total": "0+60x90",
        "disk_free_bytes": "1e11x90",
        "spool_limit_bytes": "100x90",
    }
    healthy_series["sibling_up"] = "1x90"
    series_by_alert = {
        "CannotStore": {"stores_failing": make_step_series(0, 1)},
        "DiskFilling": {"disk_free_bytes": make_step_series("1e11", "1e11-1e9")},
        "RefusingRequests": {"refused_requests_total": make_step_series(0, "0+5")},
        "RefusingRecords": {"refused_records_total": make_step_series(0, "0+1")},
        "RefusingTokens": {"refused_credentials_total": make_step_series(0, "0+1")},
        "ClickHouseFailing": {"clickhouse_failing": make_step_series(0, 1)},
        "SpoolBehind": {"spool_oldest_seconds": make_step_series(0, 400)},
        "SpoolFilling": {"spool_bytes": make_step_series(0, 60)},
        "Shedding": {"shed_logs_total": make_step_series(0, "0+1")},
        "BatchSetAside": {"spool_set_aside_batches": make_step_series(0, 1)},
        "SiblingDown": {"sibling_up": make_step_series(1, 0)},
        "HoldWindowFull": {"sampling_decided_early_spans_total": make_step_series(0, "0+1")},
    }

    def make_case(alert, series, minute=90, up="1x90"):
        input_series = {f"spanledger_{name}": values for name, values in series.items()} | {
            'up{job="spanledger"}': up
        }
        firing_query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        sample = {"labels": f'{{alertname="Spanledger{alert}"}}', "value": 1}
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in input_series.items()],
            "promql_expr_test": [
                {"expr": firing_query, "eval_time": "55m", "exp_samples": []},
                {"expr": firing_query, "eval_time": f"{minute}m", "exp_samples": [sample]},
            ],
        }

    cases = [make_case(alert, healthy_series | series) for alert, series in series_by_alert.items()]
    cases.append(make_case("Down", healthy_series, up=make_step_series(1, 0)))
    cases.append(make_case("Silent", {"requests_total": "0+60x1440 86400x60"}, 1500, "1x1500"))
    assert len(cases) == len(RULES)
    (tmp_path / "cases.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": cases})
    )
    run_tool("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_every_dashboard_panel_returns_values(tenant):
    trace_fields = {"trace_id": os.urandom(16)}
    root_attributes = {"gen_ai.operation.name": "invoke_agent", "spanledger.run.outcome": "success"}
    tenant.send_requests(
        make_traces(
            make_span("invoke_agent", root_attributes, **trace_fields),
            make_chat_span(attributes={"spanledger.cost.usd": 0.5}, **trace_fields),
            make_tool_span(status={"code": 2}, **trace_fields),
        )
    )
    tenant.call_operation("report", name="runs")  # waits for the summaries
    dashboard = json.loads((DEPLOY / "compose/grafana/dashboards/agents.json").read_text())
    assert {"Tenant": tenant.name} in query_server(tenant.server, dashboard["templating"]["list"][0]["query"])
    macros = {
        "${tenant:sqlstring}": f"'{tenant.name}'",
        "$__timeFilter(Timestamp)": "Timestamp BETWEEN toDateTime(1789990000) AND toDateTime(1790010000)",
        "$__timeInterval(Timestamp)": "toStartOfInterval(toDateTime(Timestamp), INTERVAL 60 second)",
    }
    for panel in dashboard["panels"]:
        query = panel["targets"][0]["rawSql"]
        assert "Tenant = ${tenant:sqlstring}" in query
        for macro, expansion in macros.items():
            query = query.replace(macro, expansion)
        (row,) = query_server(tenant.server, query)
        assert None not in row.values(), panel["title"]
