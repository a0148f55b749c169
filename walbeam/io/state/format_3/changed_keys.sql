-- While a copy resumes: the keys of the rows that have changed on the publisher since the copy's last snapshot.
CREATE TABLE walbeam.changed_keys (
    subscription text,
    source_oid oid,
    attempt bigint,
    batch bigint GENERATED ALWAYS AS IDENTITY,
    keys jsonb NOT NULL,  -- an array of keys, each an array of its columns' texts; a key may be in several batches
    PRIMARY KEY (subscription, source_oid, attempt, batch),
    FOREIGN KEY (subscription, source_oid) REFERENCES walbeam.tables ON DELETE CASCADE
);
