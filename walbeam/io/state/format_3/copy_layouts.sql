-- What it takes to resume a table's copy. A copy that cannot resume has no row.
CREATE TABLE walbeam.copy_layouts (
    subscription text,
    source_oid oid,
    lsn pg_lsn NOT NULL,  -- the finished ranges are as in the snapshot of this position
    pages bigint NOT NULL,
    ranges integer NOT NULL,  -- these two give each range its bounds
    shape jsonb NOT NULL,  -- the columns, publications and files that the finished ranges depend on
    PRIMARY KEY (subscription, source_oid),
    FOREIGN KEY (subscription, source_oid) REFERENCES walbeam.tables ON DELETE CASCADE
);
