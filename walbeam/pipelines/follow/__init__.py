"""Following a replication slot."""
