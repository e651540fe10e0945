-- Tables are partitioned by the time received, which a sender cannot choose. They have no TTL, since a TTL
-- cannot exempt a legal hold: see delete/retention.py. Every new part is fsynced, so the parts that it
-- replaces can be deleted at once, which erasure waits for.

CREATE TABLE IF NOT EXISTS schema_versions
(
    Version UInt32,
    Applied DateTime DEFAULT now()
)
ENGINE = MergeTree
ORDER BY Version
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS otel_traces
(
    Timestamp DateTime64(9) CODEC(Delta, ZSTD(1)),
    TraceId String CODEC(ZSTD(1)),
    SpanId String CODEC(ZSTD(1)),
    ParentSpanId String CODEC(ZSTD(1)),
    TraceState String CODEC(ZSTD(1)),
    SpanName LowCardinality(String) CODEC(ZSTD(1)),
    SpanKind LowCardinality(String) CODEC(ZSTD(1)),
    ServiceName LowCardinality(String) CODEC(ZSTD(1)),
    ResourceAttributes Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    ScopeName String CODEC(ZSTD(1)),
    ScopeVersion String CODEC(ZSTD(1)),
    SpanAttributes Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    Duration UInt64 CODEC(ZSTD(1)),
    StatusCode LowCardinality(String) CODEC(ZSTD(1)),
    StatusMessage String CODEC(ZSTD(1)),
    Events Nested(
        Timestamp DateTime64(9),
        Name LowCardinality(String),
        Attributes Map(LowCardinality(String), String)
    ) CODEC(ZSTD(1)),
    Links Nested(
        TraceId String,
        SpanId String,
        TraceState String,
        Attributes Map(LowCardinality(String), String)
    ) CODEC(ZSTD(1)),
    Tenant LowCardinality(String) CODEC(ZSTD(1)),
    Received DateTime64(9, 'UTC') CODEC(Delta, ZSTD(1)),
    Run String CODEC(ZSTD(1)),
    SampleRate UInt64 DEFAULT coalesce(toUInt64OrNull(SpanAttributes['SampleRate']), 1) CODEC(ZSTD(1)),
    INDEX by_trace TraceId TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_time Timestamp TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(Received)
PRIMARY KEY (Tenant, ServiceName, SpanName, Timestamp)
ORDER BY (Tenant, ServiceName, SpanName, Timestamp, SpanId, TraceId)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '',
    non_replicated_deduplication_window = 1000, min_bytes_for_wide_part = 268435456,
    index_granularity_bytes = 2097152, merge_max_block_size_bytes = 2097152,
    merge_selector_base = 10, max_parts_to_merge_at_once = 20;

CREATE TABLE IF NOT EXISTS otel_traces_trace_id_ts
(
    TraceId String CODEC(ZSTD(1)),
    Start DateTime CODEC(ZSTD(1)),
    End DateTime CODEC(ZSTD(1)),
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toDate(Received)
ORDER BY (TraceId, Start)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '';

CREATE MATERIALIZED VIEW IF NOT EXISTS otel_traces_trace_id_ts_mv TO otel_traces_trace_id_ts AS
SELECT TraceId, min(Timestamp) AS Start, max(Timestamp) AS End, Tenant, max(Received) AS Received
FROM otel_traces
GROUP BY Tenant, TraceId;

CREATE TABLE IF NOT EXISTS otel_logs
(
    Timestamp DateTime64(9) CODEC(Delta, ZSTD(1)),
    TraceId String CODEC(ZSTD(1)),
    SpanId String CODEC(ZSTD(1)),
    TraceFlags UInt8,
    SeverityText LowCardinality(String) CODEC(ZSTD(1)),
    SeverityNumber UInt8,
    ServiceName LowCardinality(String) CODEC(ZSTD(1)),
    Body String CODEC(ZSTD(1)),
    ResourceSchemaUrl LowCardinality(String) CODEC(ZSTD(1)),
    ResourceAttributes Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    ScopeSchemaUrl LowCardinality(String) CODEC(ZSTD(1)),
    ScopeName String CODEC(ZSTD(1)),
    ScopeVersion LowCardinality(String) CODEC(ZSTD(1)),
    ScopeAttributes Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    LogAttributes Map(LowCardinality(String), String) CODEC(ZSTD(1)),
    EventName String CODEC(ZSTD(1)),
    Tenant LowCardinality(String) CODEC(ZSTD(1)),
    Received DateTime64(9, 'UTC') CODEC(Delta, ZSTD(1)),
    Run String CODEC(ZSTD(1)),
    RecordId String CODEC(ZSTD(1)),
    INDEX by_trace TraceId TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_time Timestamp TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(Received)
PRIMARY KEY (Tenant, toStartOfFiveMinutes(Timestamp), ServiceName, Timestamp)
ORDER BY (Tenant, toStartOfFiveMinutes(Timestamp), ServiceName, Timestamp, RecordId)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '',
    non_replicated_deduplication_window = 1000, min_bytes_for_wide_part = 268435456,
    index_granularity_bytes = 2097152, merge_max_block_size_bytes = 2097152,
    merge_selector_base = 10, max_parts_to_merge_at_once = 20;

-- Every run id or session id that a record of the trace has reported.
CREATE TABLE IF NOT EXISTS trace_runs
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(ZSTD(1)),
    TraceId String,
    Run String,
    Declared Bool,
    Stored Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored Stored TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, TraceId, Run, Declared)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '';

-- Report dimensions from records that are not audit events.
CREATE TABLE IF NOT EXISTS trace_labels
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(ZSTD(1)),
    TraceId String,
    Run String,
    TaskId String,
    TaskFamily String,
    TaskRisk String,
    HarnessVersion String,
    Stored Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored Stored TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, TraceId, Run, TaskId, TaskFamily, TaskRisk, HarnessVersion)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '';

-- Model calls as they were reported. The key starts with time, so parts hardly overlap and FINAL is cheap.
CREATE TABLE IF NOT EXISTS model_call_reports
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(Delta, LZ4),
    TraceId String,
    Run String,
    Timestamp DateTime64(9) CODEC(Delta, LZ4),
    RecordId String,
    ParentSpanId String,
    ServiceName LowCardinality(String),
    ServiceVersion LowCardinality(String),
    HarnessVersion LowCardinality(String),
    Team LowCardinality(String),
    Actor LowCardinality(String),
    Agent LowCardinality(String),
    Provider LowCardinality(String),
    Model LowCardinality(String),
    Operation LowCardinality(String),
    InputTokens UInt64 CODEC(T64, LZ4),
    OutputTokens UInt64 CODEC(T64, LZ4),
    CacheReadTokens UInt64 CODEC(T64, LZ4),
    CacheWriteTokens UInt64 CODEC(T64, LZ4),
    ReasoningTokens UInt64 CODEC(T64, LZ4),
    CostUsd Nullable(Float64),
    Duration UInt64 CODEC(T64, LZ4),
    Failed Bool,
    ErrorType LowCardinality(String),
    -- 0 as reported, 1 completed from its parent or its run, 2 a duplicate: see call_deduplication.py.
    Standing UInt8 DEFAULT 0,
    -- A record without a time was given the time received, which differs in a resend.
    SentTime Int64 MATERIALIZED if(Timestamp = Received, 0, toUnixTimestamp64Nano(Timestamp)) CODEC(Delta, LZ4),
    EndSecond Int64 MATERIALIZED toUnixTimestamp64Second(Timestamp) + intDiv(Duration, 1000000000) CODEC(Delta, LZ4),
    Key UInt64 MATERIALIZED sipHash64(Tenant, TraceId, RecordId) CODEC(NONE),
    ParentKey UInt64 MATERIALIZED sipHash64(Tenant, TraceId, ParentSpanId),
    PriceKey UInt64 MATERIALIZED sipHash64(Provider, Model, intDiv(toUnixTimestamp64Second(Timestamp), 86400)),
    -- Microseconds by ClickHouse's clock. The summarizer reads new rows of this table and trace_runs by it.
    Stored Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)),
    INDEX by_trace TraceId TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_time (Timestamp, EndSecond, Received, Stored) TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree(Standing)
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, SentTime, Key)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '',
    min_bytes_for_wide_part = 33554432;

-- Rows are inserted into staging tables (*_inlet) without LowCardinality, and a view forwards them.
-- Converting a whole column is much faster than parsing each value into a dictionary, which would be half of
-- an insert's cost.
CREATE TABLE IF NOT EXISTS otel_traces_inlet ENGINE = Null EMPTY AS
SELECT * EXCEPT SampleRate REPLACE (
    CAST(Tenant, 'String') AS Tenant,
    CAST(SpanName, 'String') AS SpanName,
    CAST(SpanKind, 'String') AS SpanKind,
    CAST(ServiceName, 'String') AS ServiceName,
    CAST(StatusCode, 'String') AS StatusCode,
    CAST(ResourceAttributes, 'Map(String, String)') AS ResourceAttributes,
    CAST(SpanAttributes, 'Map(String, String)') AS SpanAttributes,
    CAST(`Events.Name`, 'Array(String)') AS `Events.Name`,
    CAST(`Events.Attributes`, 'Array(Map(String, String))') AS `Events.Attributes`,
    CAST(`Links.Attributes`, 'Array(Map(String, String))') AS `Links.Attributes`
)
FROM otel_traces;

CREATE MATERIALIZED VIEW IF NOT EXISTS otel_traces_inlet_mv TO otel_traces AS SELECT * FROM otel_traces_inlet;

CREATE TABLE IF NOT EXISTS otel_logs_inlet ENGINE = Null EMPTY AS
SELECT * REPLACE (
    CAST(Tenant, 'String') AS Tenant,
    CAST(SeverityText, 'String') AS SeverityText,
    CAST(ServiceName, 'String') AS ServiceName,
    CAST(ResourceSchemaUrl, 'String') AS ResourceSchemaUrl,
    CAST(ScopeSchemaUrl, 'String') AS ScopeSchemaUrl,
    CAST(ScopeVersion, 'String') AS ScopeVersion,
    CAST(ResourceAttributes, 'Map(String, String)') AS ResourceAttributes,
    CAST(ScopeAttributes, 'Map(String, String)') AS ScopeAttributes,
    CAST(LogAttributes, 'Map(String, String)') AS LogAttributes
)
FROM otel_logs;

CREATE MATERIALIZED VIEW IF NOT EXISTS otel_logs_inlet_mv TO otel_logs AS SELECT * FROM otel_logs_inlet;

CREATE TABLE IF NOT EXISTS model_call_reports_inlet ENGINE = Null EMPTY AS
SELECT * EXCEPT Standing REPLACE (
    CAST(Tenant, 'String') AS Tenant,
    CAST(ServiceName, 'String') AS ServiceName,
    CAST(ServiceVersion, 'String') AS ServiceVersion,
    CAST(HarnessVersion, 'String') AS HarnessVersion,
    CAST(Team, 'String') AS Team,
    CAST(Actor, 'String') AS Actor,
    CAST(Agent, 'String') AS Agent,
    CAST(Provider, 'String') AS Provider,
    CAST(Model, 'String') AS Model,
    CAST(Operation, 'String') AS Operation,
    CAST(ErrorType, 'String') AS ErrorType
)
FROM model_call_reports;

CREATE MATERIALIZED VIEW IF NOT EXISTS model_call_reports_inlet_mv TO model_call_reports AS SELECT * FROM model_call_reports_inlet;

-- A declared run id takes precedence over a session id. If a trace has several of equal precedence, each
-- record uses its own.
CREATE OR REPLACE VIEW trace_run_names AS
SELECT
    Tenant, TraceId,
    substring(min(concat(if(Declared, '0', '1'), Run)), 2) AS Named,
    Named != substring(max(concat(if(Declared, '1', '0'), Run)), 2) AS Several
FROM trace_runs
GROUP BY Tenant, TraceId;

-- Dollars per million tokens, for each provider, model and day seen. A tier applies from its number of input
-- tokens. HalfHour is 0, or runs from 1 to 48 where the price changes during the day.
CREATE TABLE IF NOT EXISTS model_prices
(
    PriceKey UInt64,
    HalfHour UInt8,
    FromTokens UInt64,
    Known Bool,
    Input Float64,
    Output Float64,
    CacheRead Float64,
    CacheWrite Float64,
    Request Float64,
    Source String
)
ENGINE = ReplacingMergeTree
ORDER BY (PriceKey, HalfHour, FromTokens)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- A call that succeeded and reported no tokens has an unknown cost. Run is still the record's own.
CREATE OR REPLACE VIEW priced_model_calls AS
WITH if(
    PriceKey IN (SELECT PriceKey FROM model_prices WHERE HalfHour > 0),
    1 + intDiv(toUnixTimestamp64Second(Timestamp) % 86400, 1800),
    0
) AS half_hour
SELECT
    Tenant, Timestamp, Received, TraceId, RecordId, ParentSpanId, Run,
    ServiceName, ServiceVersion, HarnessVersion, Team, Actor, Agent, Provider, Model, Operation,
    InputTokens, OutputTokens, CacheReadTokens, CacheWriteTokens, ReasoningTokens,
    coalesce(call.CostUsd, if(
        Known AND (Failed OR InputTokens > 0 OR OutputTokens > 0),
        Request + (
            greatest(toFloat64(InputTokens) - CacheReadTokens - CacheWriteTokens, 0) * Input
            + CacheReadTokens * CacheRead + CacheWriteTokens * CacheWrite + OutputTokens * Output
        ) / 1e6,
        NULL
    )) AS CostUsd,
    Duration, Failed, ErrorType
FROM model_call_reports AS call FINAL
ASOF LEFT JOIN (SELECT bitXor(PriceKey, HalfHour) AS Slot, * EXCEPT (PriceKey, Source) FROM model_prices) AS price
    ON bitXor(call.PriceKey, toUInt64(half_hour)) = price.Slot AND call.InputTokens >= price.FromTokens
WHERE Standing < 2;

-- The next two tables hold the results of the join. A row is replaced by a later Revision under its key, and
-- deleted by one with Deleted set: see write/summaries.py.
CREATE TABLE IF NOT EXISTS run_summaries
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(Delta, LZ4),
    TraceId String,
    Run String,
    Timestamp DateTime64(9) CODEC(Delta, LZ4),
    Key UInt64 CODEC(NONE),
    Duration UInt64 CODEC(T64, LZ4),
    Revision UInt64,
    Digest UInt64 CODEC(NONE),
    Deleted Bool,
    ServiceName LowCardinality(String),
    Version LowCardinality(String),
    Environment LowCardinality(String),
    Team LowCardinality(String),
    Actor LowCardinality(String),
    Agent LowCardinality(String),
    Model LowCardinality(String),
    TaskFamily LowCardinality(String),
    TaskRisk LowCardinality(String),
    Status LowCardinality(String),
    ErrorType LowCardinality(String),
    Ended Bool,
    Outcome LowCardinality(String),
    Graded Bool,
    TaskId String,
    RepositorySize Nullable(UInt64),
    TraceIds Array(String),
    Models Array(LowCardinality(String)),
    ContextTokens UInt64 CODEC(T64, LZ4),
    ModelCalls UInt32,
    FailedModelCalls UInt32,
    RetryModelCalls UInt32,
    UnpricedCalls UInt32,
    InputTokens UInt64 CODEC(T64, LZ4),
    OutputTokens UInt64 CODEC(T64, LZ4),
    CacheReadTokens UInt64 CODEC(T64, LZ4),
    CacheWriteTokens UInt64 CODEC(T64, LZ4),
    ReasoningTokens UInt64 CODEC(T64, LZ4),
    CostUsd Nullable(Float64),
    RetryCostUsd Float64,
    ToolCostUsd Nullable(Float64),
    Tools Array(LowCardinality(String)),
    ToolCalls UInt32,
    ToolErrors UInt32,
    UnknownToolErrors UInt32,
    Retries UInt32,
    Restores UInt32,
    CriticalPath UInt64 CODEC(T64, LZ4),
    ModelTime UInt64 CODEC(T64, LZ4),
    ToolTime UInt64 CODEC(T64, LZ4),
    WaitingTime UInt64 CODEC(T64, LZ4),
    Decisions UInt32,
    Approvals UInt32,
    DeniedTools Array(LowCardinality(String)),
    Concerns Array(LowCardinality(String)),
    TakenOver Bool,
    Commits UInt32,
    Delegations UInt32,
    Verifiers Array(LowCardinality(String)),
    VerifierChecks Array(UInt32),
    VerifierFailures Array(UInt32),
    VerifierRechecks Array(UInt32),
    VerifierFlips Array(UInt32),
    FalseCompletion Bool,
    ValueUsd Nullable(Float64),
    LossUsd Nullable(Float64),
    LaborSavedMinutes Nullable(Float64),
    HumanMinutes Nullable(Float64),
    Findings Array(LowCardinality(String)),
    Attributed Bool,
    FailureClass LowCardinality(String),
    FailureConfidence Float64,
    FailureCluster LowCardinality(String),
    FailureTitle LowCardinality(String),
    INDEX by_run Run TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(Revision)
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, Timestamp, Key)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '',
    min_bytes_for_wide_part = 33554432, merge_max_block_size_bytes = 2097152;

CREATE TABLE IF NOT EXISTS tool_call_summaries
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC') CODEC(Delta, LZ4),
    TraceId String,
    Run String,
    Timestamp DateTime64(9) CODEC(Delta, LZ4),
    Key UInt64 CODEC(NONE),
    Duration UInt64 CODEC(T64, LZ4),
    Revision UInt64,
    Digest UInt64 CODEC(NONE),
    Deleted Bool,
    ServiceName LowCardinality(String),
    Version LowCardinality(String),
    Environment LowCardinality(String),
    Team LowCardinality(String),
    Actor LowCardinality(String),
    Agent LowCardinality(String),
    Model LowCardinality(String),
    TaskFamily LowCardinality(String),
    TaskRisk LowCardinality(String),
    Status LowCardinality(String),
    ErrorType LowCardinality(String),
    SpanId String,
    Tool LowCardinality(String),
    Action LowCardinality(String),
    ExitCode Nullable(Int64),
    UnknownError Bool,
    Retry Bool,
    Decision LowCardinality(String),
    DecidedBy LowCardinality(String),
    Approver LowCardinality(String),
    INDEX by_run Run TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(Revision)
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, Timestamp, Key)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '',
    min_bytes_for_wide_part = 33554432;

-- The log position of each decision with an id, and of each record that cites one outside its run (Wanted).
CREATE TABLE IF NOT EXISTS decision_links
(
    Tenant LowCardinality(String),
    Received DateTime64(9, 'UTC'),
    TraceId String,
    Run String,
    Origin LowCardinality(String),
    Key UInt64 CODEC(NONE),
    Wanted Bool,
    Position UInt64
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMM(Received)
ORDER BY (Tenant, Origin, Wanted, Key, Position)
SETTINGS
    fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0, auto_statistics_types = '';

-- How far each log has been summarized. It is stored with the rows, so a new database is backfilled.
CREATE TABLE IF NOT EXISTS summary_cursors
(
    Tenant String,
    Origin String,
    Method String,
    Position UInt64,
    Stored Int64
)
ENGINE = ReplacingMergeTree
ORDER BY (Tenant, Origin)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE OR REPLACE VIEW runs AS
SELECT
    * EXCEPT (Key, Revision, Digest, Deleted),
    multiIf(Ended, 'terminated', Received < now() - INTERVAL 30 MINUTE, 'timed_out', 'running') AS State,
    (ToolErrors + FailedModelCalls + Restores > 0)
        AND (Outcome = 'success' OR (Outcome = 'unknown' AND Status = 'ok')) AS Recovered
FROM run_summaries FINAL
WHERE NOT Deleted;

CREATE OR REPLACE VIEW tool_calls AS
SELECT * EXCEPT (Key, Revision, Digest, Deleted) FROM tool_call_summaries FINAL WHERE NOT Deleted;

-- ClickHouse leaves the join out of a query that does not use it. Run is the name that `runs` has, which is the
-- trace's own id if none of its audit events names a run or session.
CREATE OR REPLACE VIEW model_calls AS
SELECT
    call.Tenant AS Tenant, Timestamp, Received, call.TraceId AS TraceId, RecordId, ParentSpanId,
    multiIf(
        trace.Several AND call.Run != '', call.Run,
        trace.Named != '', trace.Named,
        call.Run != '', call.Run,
        call.TraceId
    ) AS NamedRun,
    if(trace.Named != '' AND (call.Tenant, call.TraceId) IN (SELECT Tenant, Run FROM runs WHERE length(Run) = 32),
        call.TraceId, NamedRun) AS Run,
    ServiceName, ServiceVersion, HarnessVersion,
    if(HarnessVersion != '', HarnessVersion, ServiceVersion) AS Version,
    Team, Actor, Agent, Provider, Model, Operation,
    InputTokens, OutputTokens, CacheReadTokens, CacheWriteTokens, ReasoningTokens, CostUsd,
    Duration, Failed, ErrorType
FROM priced_model_calls AS call
LEFT ANY JOIN trace_run_names AS trace ON call.Tenant = trace.Tenant AND call.TraceId = trace.TraceId;
