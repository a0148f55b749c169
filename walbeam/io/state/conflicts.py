"""The table of conflicts that were skipped or applied."""

# A streamed transaction's conflicts are stored with the LSN 0/0, and get theirs before it commits. Takes their lowest
# id and that LSN. Gives each table, type and action with a count, and the key and rows of its first conflict.
SET_FINISH_LSN = """
    WITH finished AS (
        UPDATE walbeam.conflicts SET finish_lsn = $2 WHERE id >= $1 AND finish_lsn = '0/0'
        RETURNING id, table_name, conflict, action)
    SELECT table_name, conflict, action, total, key, local_row, remote_row FROM walbeam.conflicts
    JOIN (SELECT min(id) AS id, count(*) AS total FROM finished GROUP BY table_name, conflict, action) f USING (id)"""


def record_conflicts_sql(rows: str, shown: int) -> str:
    """Stores what the query `rows` gives. Returns the finish LSN, key, both rows and id of the first few."""
    facts = "finish_lsn, key, local_row, remote_row"
    insert = f"INSERT INTO walbeam.conflicts (subscription, conflict, action, table_name, {facts}) {rows}"
    return f"WITH stored AS ({insert} RETURNING {facts}, id) SELECT * FROM stored LIMIT {shown}"
