-- What --copy-schema and cutover have moved outside the stream. The stamps stand for the state of each side at that
-- time, so a later cutover can tell which side has changed since.
CREATE TABLE walbeam.moved (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    kind text,
    name text NOT NULL,
    source_stamp text NOT NULL,
    target_stamp text NOT NULL,
    name_hash bytea,  -- a function's name with its arguments can be too long for a key
    PRIMARY KEY (subscription, kind, name_hash)
);
