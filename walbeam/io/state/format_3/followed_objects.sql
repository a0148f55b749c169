-- With --follow-ddl: the publisher's definitions as of the stored position, by its own OIDs.
CREATE TABLE walbeam.followed_objects (
    subscription text REFERENCES walbeam.subscriptions ON DELETE CASCADE,
    catalog oid,
    oid oid,
    number integer,
    relation oid NOT NULL,  -- the table or the domain that it is a part of; else 0
    name text NOT NULL,
    facts jsonb NOT NULL,
    PRIMARY KEY (subscription, oid, catalog, number)
);
CREATE INDEX ON walbeam.followed_objects (subscription, relation);
CREATE INDEX ON walbeam.followed_objects (subscription, name);
