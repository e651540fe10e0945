-- The table and column names are part of the stored format. Traces and runs appear only as keys: 64-bit hashes.

-- A row is a bucket: an interval of one tenant's traffic, with one file of buffered spans. The other tables'
-- primary keys start with the bucket (`pane`), so that inserts are adjacent and eviction deletes a range.
CREATE TABLE panes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant TEXT NOT NULL,
    opened REAL NOT NULL,
    last REAL NOT NULL,
    file TEXT,  -- NULL once the bucket is evicted, and only its marks remain
    size INTEGER NOT NULL DEFAULT 0,
    entries INTEGER NOT NULL DEFAULT 0,  -- its rows in held and links
    marks INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX live_panes ON panes (tenant, id) WHERE file IS NOT NULL;

-- One request's buffered spans: a frame in its bucket's file.
CREATE TABLE chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, pane INTEGER, start INTEGER, size INTEGER);
CREATE INDEX chunks_by_pane ON chunks (pane);

-- How many spans of a trace are buffered in a chunk.
CREATE TABLE held (
    pane INTEGER, trace INTEGER, chunk INTEGER, spans INTEGER, PRIMARY KEY (pane, trace, chunk)
) WITHOUT ROWID;

-- From a trace's key to its run's key, and the reverse.
CREATE TABLE links (pane INTEGER, name INTEGER, other INTEGER, PRIMARY KEY (pane, name, other)) WITHOUT ROWID;

-- The keys of the traces and runs that have a keep decision.
CREATE TABLE marks (name INTEGER PRIMARY KEY, pane INTEGER);
CREATE INDEX marks_by_pane ON marks (pane);

-- Moved out of held by a keep decision, and not yet confirmed to be in ClickHouse.
CREATE TABLE rescued (chunk INTEGER, trace INTEGER, PRIMARY KEY (chunk, trace)) WITHOUT ROWID;

-- The spool segments that were ingested most recently, so that a retry skips them.
CREATE TABLE absorbed (id INTEGER PRIMARY KEY, segment TEXT UNIQUE, received INTEGER);
CREATE TABLE counts (tenant TEXT, name TEXT, value INTEGER, PRIMARY KEY (tenant, name)) WITHOUT ROWID;
