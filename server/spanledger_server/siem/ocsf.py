"""Converts feed lines to events of the Open Cybersecurity Schema Framework (OCSF)."""

from datetime import datetime
from typing import Any

OCSF_VERSION = "1.8.0"
CLASS_API_ACTIVITY, CLASS_DETECTION_FINDING = 6003, 2004
ACTIVITY_CREATE, ACTIVITY_READ, ACTIVITY_DELETE, ACTIVITY_OTHER = 1, 2, 4, 99
SEVERITY_INFORMATIONAL, SEVERITY_LOW, SEVERITY_MEDIUM = 1, 2, 3
STATUS_UNKNOWN, STATUS_SUCCESS, STATUS_FAILURE, STATUS_NEW = 0, 1, 2, 1
PRODUCT_NAME = "Spanledger"

_ACTIVITIES = {"erasure": (ACTIVITY_DELETE, "Delete"), "access": (ACTIVITY_READ, "Read")}
_STATUSES = {"ok": STATUS_SUCCESS, "allow": STATUS_SUCCESS, "error": STATUS_FAILURE, "deny": STATUS_FAILURE}

type JsonObject = dict[str, Any]


def convert_to_ocsf(line: JsonObject, tenant: str) -> JsonObject:
    """Return the feed `line` as an OCSF event. `unmapped` contains the whole line, so no field is lost."""
    event = _build_detection_finding(line) if line["kind"] == "finding" else _build_api_activity(line)
    metadata = {
        "version": OCSF_VERSION,
        "product": {"name": PRODUCT_NAME, "vendor_name": PRODUCT_NAME},
        "uid": line["cursor"],
        "log_name": line["origin"],
        "logged_time": _parse_unix_milliseconds(line["received"]),
        "tenant_uid": tenant,
        "correlation_uid": line.get("run_id"),
    }
    return _omit_none_values(
        **event,
        category_uid=event["class_uid"] // 1000,
        type_uid=event["class_uid"] * 100 + event["activity_id"],
        time=_parse_unix_milliseconds(line["time"] or line["received"]),
        metadata=_omit_none_values(**metadata),
        resources=[{"name": target} for target in line.get("targets", ())] or None,
        unmapped=_omit_none_values(**line),
    )


def _build_api_activity(line: JsonObject) -> JsonObject:
    kind = line["type"] or "erased"
    activity_id, activity_name = _ACTIVITIES.get(line["kind"], (ACTIVITY_OTHER, kind))
    service = line.get("service") or ("unknown" if line["kind"] == "event" else PRODUCT_NAME)
    user = line.get("actor") or line.get("subject")
    result = line.get("decision") or line.get("status") or ""
    return {
        "class_uid": CLASS_API_ACTIVITY,
        "activity_id": activity_id,
        "activity_name": activity_name,
        "severity_id": SEVERITY_INFORMATIONAL,
        "status_id": _STATUSES.get(result, STATUS_UNKNOWN) if line["kind"] == "event" else STATUS_SUCCESS,
        "api": {"operation": line.get("tool") or kind},
        "actor": _omit_none_values(
            app_name=line.get("agent") or service, user={"name": user} if user else None
        ),
        "src_endpoint": {"svc_name": service},
    }


def _build_detection_finding(line: JsonObject) -> JsonObject:
    kind = line.get("body", {}).get("kind", "erased")
    return {
        "class_uid": CLASS_DETECTION_FINDING,
        "activity_id": ACTIVITY_CREATE,
        "activity_name": "Create",
        "severity_id": SEVERITY_LOW if kind == "unjudged" else SEVERITY_MEDIUM,
        "status_id": STATUS_NEW,
        "finding_info": {"uid": line["cursor"], "title": kind, "types": [kind]},
    }


def _omit_none_values(**fields: object) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _parse_unix_milliseconds(rfc3339: str) -> int:
    return int(datetime.fromisoformat(rfc3339).timestamp() * 1000)
