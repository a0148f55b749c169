"""Everything that talks to a server or a file."""
