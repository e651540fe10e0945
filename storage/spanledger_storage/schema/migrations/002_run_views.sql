-- A run that failed has not recovered. Attributed is the stored result of that rule: see
-- spanledger_audit/evidence/failure.py.
CREATE OR REPLACE VIEW runs AS
SELECT
    * EXCEPT (Key, Revision, Digest, Deleted),
    multiIf(Ended, 'terminated', Received < now() - INTERVAL 30 MINUTE, 'timed_out', 'running') AS State,
    (ToolErrors + FailedModelCalls + Restores > 0) AND NOT Attributed
        AND (Outcome = 'success' OR (Outcome = 'unknown' AND Status = 'ok')) AS Recovered
FROM run_summaries FINAL
WHERE NOT Deleted;

-- Run is the id that `runs` has. A subagent's session is not in `runs`, since the join makes it part of its caller's
-- run, so its calls get the run of their trace that is. ClickHouse skips both joins if a query uses no run id.
CREATE OR REPLACE VIEW model_calls AS
SELECT
    call.Tenant AS Tenant, Timestamp, Received, call.TraceId AS TraceId, RecordId, ParentSpanId,
    multiIf(
        trace.Several AND call.Run != '', call.Run,
        trace.Named != '', trace.Named,
        call.Run != '', call.Run,
        call.TraceId
    ) AS NamedRun,
    multiIf(
        notEmpty(shared.Runs) AND NOT has(shared.Runs, NamedRun), arrayMin(shared.Runs),
        trace.Named != '' AND (call.Tenant, call.TraceId) IN (SELECT Tenant, Run FROM runs WHERE length(Run) = 32),
        call.TraceId,
        NamedRun
    ) AS Run,
    ServiceName, ServiceVersion, HarnessVersion,
    if(HarnessVersion != '', HarnessVersion, ServiceVersion) AS Version,
    Team, Actor, Agent, Provider, Model, Operation,
    InputTokens, OutputTokens, CacheReadTokens, CacheWriteTokens, ReasoningTokens, CostUsd,
    Duration, Failed, ErrorType
FROM priced_model_calls AS call
LEFT ANY JOIN trace_run_names AS trace ON call.Tenant = trace.Tenant AND call.TraceId = trace.TraceId
LEFT ANY JOIN (
    SELECT Tenant, TraceId, groupUniqArrayIf(Run, (Tenant, Run) IN (SELECT Tenant, Run FROM runs)) AS Runs
    FROM trace_runs
    GROUP BY Tenant, TraceId
    HAVING min(Run) != max(Run)
) AS shared ON call.Tenant = shared.Tenant AND call.TraceId = shared.TraceId;
