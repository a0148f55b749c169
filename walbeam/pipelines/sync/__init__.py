"""How a table joins: its copy, its indexes, its catch-up and its handover to the main stream."""
