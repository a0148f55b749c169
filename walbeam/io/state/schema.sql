-- What walbeam stores on the target, in format 1. `Store.upgrade` brings it to the newest format.
CREATE TABLE walbeam.format (version integer PRIMARY KEY);
INSERT INTO walbeam.format VALUES (1);

CREATE TABLE walbeam.subscriptions (
    name text PRIMARY KEY,
    system_id text NOT NULL,
    database_oid oid NOT NULL,
    timeline integer NOT NULL,
    publications text[] NOT NULL,
    next_publications text[],  -- these take over when the stream reaches next_publications_at
    next_publications_at pg_lsn,
    origin text NOT NULL,
    two_phase boolean NOT NULL,
    failover boolean NOT NULL,
    streaming text NOT NULL DEFAULT 'default',
    skip_lsn pg_lsn,
    refused_lsn pg_lsn,
    spill_dir text,
    last_error text,
    last_error_at timestamptz,
    settings jsonb NOT NULL DEFAULT '{}',
    activity jsonb NOT NULL DEFAULT '{}'  -- what the running process is doing
);

-- One row for each slot. It changes in the same transaction as the data.
CREATE TABLE walbeam.progress (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    slot text,
    lsn pg_lsn NOT NULL,
    owner bigint NOT NULL DEFAULT 0,  -- the one process that may move it
    commit_time timestamptz,
    transactions bigint NOT NULL DEFAULT 0,
    changes bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (subscription, slot)
) WITH (fillfactor = 10);

CREATE TABLE walbeam.tables (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    source_oid oid,
    schema_name text NOT NULL,
    table_name text NOT NULL,
    state text NOT NULL,
    start_lsn pg_lsn,  -- transactions that finish below this are in the table
    published boolean NOT NULL DEFAULT true,
    membership text[] NOT NULL,  -- the publisher's catalog rows that publish it
    selection text NOT NULL,  -- its row filters and column list
    partitions oid[] NOT NULL,  -- all whose rows it has been sent, if it is published by its root
    resync boolean NOT NULL DEFAULT false,
    attempt bigint NOT NULL DEFAULT 0,  -- of its copy
    expected_rows bigint NOT NULL DEFAULT 0,
    copied_rows bigint NOT NULL DEFAULT 0,
    error text,
    error_status integer,  -- the exit status that the error stands for; 0 if it will pass by itself
    PRIMARY KEY (subscription, source_oid)
);

-- The finished ranges of unfinished copies. A retry removes the rows that these transactions wrote.
CREATE TABLE walbeam.ranges (
    subscription text,
    source_oid oid,
    attempt bigint,
    number integer,
    xid xid8 NOT NULL,
    row_count bigint NOT NULL,
    PRIMARY KEY (subscription, source_oid, attempt, number),
    FOREIGN KEY (subscription, source_oid) REFERENCES walbeam.tables ON DELETE CASCADE
);

-- What --copy-schema builds after the copy. A row goes in the same transaction as its statement runs.
CREATE TABLE walbeam.deferred (
    subscription text NOT NULL REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    label text NOT NULL,
    statement text NOT NULL,
    depth integer NOT NULL,  -- 1 for an index, plus 1 for each partitioned index above it; 0 for all else
    tables oid[] NOT NULL,  -- the published tables that it waits for
    error text
);

-- Transactions that have ended here, but past the stored position. A prepared transaction writes its own row, which is
-- visible if and only if it has committed.
CREATE TABLE walbeam.prepared (
    subscription text,
    xid bigint,
    PRIMARY KEY (subscription, xid)
);

CREATE TABLE walbeam.counters (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    name text,
    value bigint NOT NULL,
    PRIMARY KEY (subscription, name)
);

CREATE TABLE walbeam.conflicts (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription text NOT NULL,
    detected_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    conflict text NOT NULL,
    action text NOT NULL,
    table_name text NOT NULL,
    finish_lsn pg_lsn NOT NULL,
    key json,
    local_row json,
    remote_row json
);

-- Changes on their way to the change log. A row is written in the same transaction as its changes.
CREATE TABLE walbeam.outbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    subscription text NOT NULL,
    slot text NOT NULL,
    xid bigint NOT NULL,
    lsn pg_lsn,  -- of its commit; NULL until that is known
    commit_time bigint,  -- as pgoutput sends it
    changes integer NOT NULL,
    size integer NOT NULL,  -- of the content before compression
    content bytea NOT NULL,
    part bigint,  -- rows of one part go to the same files
    changes_before bigint  -- in the same transaction
);
ALTER TABLE walbeam.outbox ALTER content SET STORAGE EXTERNAL;
CREATE INDEX ON walbeam.outbox (subscription, xid) WHERE lsn IS NULL;

-- The change log's files of copied ranges. They are published once the copy has all its ranges.
CREATE TABLE walbeam.outbox_files (
    subscription text NOT NULL,
    source_oid oid NOT NULL,
    attempt bigint NOT NULL,
    lsn pg_lsn NOT NULL,
    ranges integer NOT NULL,
    staged text PRIMARY KEY,
    path text NOT NULL
);
