-- Each table's definition on the publisher: taken at its copy, and kept up to date by `walbeam run`.
CREATE TABLE walbeam.table_definitions (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    source_oid oid,
    definition jsonb NOT NULL,
    changes text[] NOT NULL,  -- what has changed rows without sending them, since the copy or an equal `verify`
    PRIMARY KEY (subscription, source_oid)
);
