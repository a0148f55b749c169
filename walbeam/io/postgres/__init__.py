"""Connections, the wire and the catalog, on either server."""
