"""What a stream asks of pgoutput, in the two forms that the publisher takes."""

from __future__ import annotations

from dataclasses import dataclass

from walbeam.io.postgres.connections import literal, quote
from walbeam.options import Origin, Streaming
from walbeam.protocol.encodings import UTF8
from walbeam.protocol.lsn import format_lsn


@dataclass(frozen=True)
class PgoutputOptions:
    server_version: int
    slot: str
    publications: list[str]
    binary: bool = False
    streaming: Streaming = Streaming.OFF
    two_phase: bool = False
    origin: Origin = Origin.ANY
    messages: bool = False
    encoding: str = UTF8  # not an option, but the connection's

    def options(self) -> dict[str, str]:
        """Parallel apply needs no more than `streaming 'on'`, so every publisher gets it."""
        protocol = 4 if self.server_version >= 160000 else 3 if self.server_version >= 150000 else 2
        options = {"proto_version": str(protocol), "publication_names": ",".join(map(quote, self.publications))}
        options |= {"binary": "true"} if self.binary else {}
        options |= {} if self.streaming is Streaming.OFF else {"streaming": "parallel" if protocol >= 4 else "on"}
        options |= {"messages": "true"} if self.messages else {}
        options |= {"two_phase": "on"} if self.two_phase else {}
        options |= {"origin": "none"} if self.origin is Origin.NONE else {}
        return options

    def start_command(self, position: int) -> str:
        listed = ", ".join(f"{name} {_plain_literal(value)}" for name, value in self.options().items())
        return f"START_REPLICATION SLOT {quote(self.slot)} LOGICAL {format_lsn(position)} ({listed})"

    def function_arguments(self) -> str:
        return ", ".join(f"{literal(name)}, {literal(value)}" for name, value in self.options().items())


def _plain_literal(text: str) -> str:
    """Replication commands have no E'' strings, so backslashes are kept from psycopg's quoting."""
    return "'" + "\\".join(literal(part)[1:-1] for part in text.split("\\")) + "'"
