"""The table of conflicts that were skipped or applied."""


def record_conflicts_sql(rows: str, shown: int) -> str:
    """Stores what the query `rows` gives. Returns the finish LSN, key, local row and remote row of the first few."""
    facts = "finish_lsn, key, local_row, remote_row"
    insert = f"INSERT INTO walbeam.conflicts (subscription, conflict, action, table_name, {facts}) {rows}"
    return f"WITH stored AS ({insert} RETURNING {facts}) SELECT * FROM stored LIMIT {shown}"
