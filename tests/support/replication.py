import re

# Too long and too random to be compressed into its row.
TOASTED = "(select string_agg(md5(n::text), '') from generate_series(1, 100) n)"
# Enough rows for the publisher to stream them.
MANY = 2000


def subscribe(pair, schema, *options, publish="for all tables"):
    pair.create(schema, publish)
    pair.walbeam.sync(*options)


def rows_from(first, table="t", count=MANY):
    return f"insert into {table} select n, 'v' || n from generate_series({first}, {first + count - 1}) n"


def counters(database):
    return dict(database.sql("select name, value from walbeam.counters"))


def refusals(text):
    """The finish LSNs that the messages offer to skip."""
    return re.findall(r"walbeam skip (\w+/\w+)", text)


def skip_next_refusal(pair, run):
    """Wait for an endless run to stop at a transaction, skip that one, and give the message."""
    query = """select refused_lsn::text, last_error from walbeam.subscriptions
               where position(refused_lsn::text in last_error) > 0
                 and refused_lsn >= (select max(lsn) from walbeam.progress)"""
    ((lsn, message),) = run.wait_for(lambda: pair.target.sql(query), "a refusal")
    pair.walbeam("skip", lsn)
    run.wait_for_log(f"Skipped the transaction that finishes at {lsn}")
    return message


def prepare(database, statements, gid):
    database.sql(f"begin; {statements}; prepare transaction '{gid}'")


def prepared_count(database):
    return database.value("select count(*) from pg_prepared_xacts where database = current_database()")


def writers_in_transaction(database):
    return database.value(
        """select count(*) from pg_stat_activity where datname = current_database()
           and application_name like 'walbeam stream writer%' and backend_xid is not null"""
    )


def flush_log(database):
    """The publisher decodes only flushed WAL, and an open or aborted transaction flushes none."""
    database.sql("select pg_logical_emit_message(true, 'flush', '')")
