"""Following schema changes: their capture on the publisher, and the statements that repeat them on the target."""
