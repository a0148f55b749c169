"""The decoder on bytes that a real server has just sent, whole and damaged, compiled and plain."""

import importlib
import os
import random
import sys
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from unittest import mock

import pytest

import walbeam
from tests.support import pgoutput
from walbeam.errors import ProtocolError
from walbeam.protocol import messages, wire
from walbeam.protocol.changes import UNCHANGED, Change, read_frames
from walbeam.protocol.cutter import RunCutter
from walbeam.protocol.lsn import format_lsn, parse_lsn
from walbeam.protocol.runs import Kind
from walbeam.transforms import fold


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4])
def test_recorded_stream(database, protocol, binary):
    def number(value):
        return value.to_bytes(4) if binary else b"%d" % value

    runs = pgoutput.cut(pgoutput.record(database, protocol, binary), resolve=pgoutput.resolver(binary))
    frames = [frame for run in runs for _, frame in read_frames(run.payload, run.tables)]
    changes = [(frame.operation, frame.old, frame.new) for frame in frames if isinstance(frame, Change)]
    assert changes[:5] == [
        ("insert", None, [number(1), b"wren", b"x" * 3000, b"small"]),
        ("insert", None, [number(2), None, b"", None]),
        ("update", None, [number(1), b"owl", UNCHANGED, b"small"]),
        ("update", [number(2), None, None, None], [number(3), None, b"", None]),
        ("delete", [number(3), None, None, None], None),
    ]
    assert [frame.restart_identity for frame in frames if isinstance(frame, messages.Truncate)] == [True]
    described = messages.decode(next(iter(runs[0].tables.values())).definition)
    assert (described.schema, described.name) == ("public", "birds")
    assert [(column.name, column.in_identity) for column in described.columns][:2] == [("id", True), ("name", False)]
    assert [run.sequence for run in runs] == list(range(len(runs)))
    kinds = {run.kind for run in runs}
    assert ({Kind.SEGMENT, Kind.FINISH} <= kinds) == (protocol > 1)
    assert changes[-1][2][0] == number(0)  # the prepared one
    ends = [run.ending.end_lsn for run in runs if run.ending]
    assert ends == sorted(set(ends))
    assert ends[-1] <= parse_lsn(database.lsn())


@pytest.fixture(scope="module")
def plain():
    """The modules as Python runs their source, where reading out of bounds raises IndexError."""
    root = Path(walbeam.__file__).parent
    finders = {str(root / part): FileFinder(str(root / part), (SourceFileLoader, [".py"])) for part in HOT_PACKAGES}
    with mock.patch.dict(sys.modules), mock.patch.dict(sys.path_importer_cache, finders):
        for name in [name for name in sys.modules if name.startswith(tuple(f"walbeam.{p}" for p in HOT_PACKAGES))]:
            if not name.endswith(("messages", "runs", "batches")):
                del sys.modules[name]
        with mock.patch.dict(vars(walbeam)):
            names = ("protocol.cutter", "transforms.fold", "protocol.wire")
            return [importlib.import_module(f"walbeam.{name}") for name in names]


HOT_PACKAGES = ("protocol", "transforms")


def outcome(data, cutter_kind, folder_kind):
    machine = pgoutput.cutter(kind=cutter_kind, run_size=300)
    try:
        machine.feed(data, 0, len(data))
        machine.flush()
        for run in machine.runs:
            list(read_frames(run.payload, run.tables))
    except ProtocolError:
        pass
    results = []
    for run in machine.runs:
        try:
            results.append(folder_kind(run.payload, run.tables).fold(True))
        except ProtocolError as error:
            results.append(str(error))
    return machine.runs, results


def damaged(bodies, chance):
    bodies = [bytearray(body) for body in bodies]
    for _ in range(chance.randint(1, 3)):
        body = chance.choice(bodies)
        at = chance.randrange(len(body) + 1)
        match chance.randrange(4):
            case 0:
                del body[at:]
            case 1:
                body[at : at + 1] = chance.choice(
                    [b"\0", b"\xff", b"\x7f", b"u", b"n", b"t", b"K", chance.randbytes(1)]
                )
            case 2:
                body[at:at] = chance.randbytes(chance.randint(1, 5))
            case 3:
                bodies.insert(chance.randrange(len(bodies)), bytearray(body))
    data = pgoutput.wire(bodies)
    if chance.random() < 0.2:
        data[chance.randrange(len(data))] = chance.randrange(256)
    return data


def test_damaged_streams_give_protocol_errors_alone(database, plain):
    plain_cutter, plain_fold, plain_wire = plain
    assert plain_fold.__file__.endswith(".py")
    assert not fold.__file__.endswith(".py"), "the package was installed without compiling it"
    recorded = pgoutput.record(database, 4, binary=False)
    seeds = [body.replace((3000).to_bytes(4) + b"x" * 3000, b"\0\0\0\1x") for body in recorded]
    seeds = [body for at, body in enumerate(seeds) if at < 30 or body[:1] != b"I" or at % 200 == 0]
    chance, differing = random.Random(1), 0
    whole = outcome(pgoutput.wire(seeds), RunCutter, fold.Folder)
    for _ in range(int(os.environ.get("WALBEAM_TEST_FUZZ_CASES", 1500))):
        data = damaged(seeds, chance)
        compiled = outcome(data, RunCutter, fold.Folder)
        assert compiled == outcome(data, plain_cutter.RunCutter, plain_fold.Folder)
        differing += compiled != whole
        assert unwrapped(wire, data[:300]) == unwrapped(plain_wire, data[:300])
    assert differing > 1000


def unwrapped(module, data):
    out = bytearray()
    try:
        return module.unwrap(bytearray(data)), module.as_log_data(bytearray(data), out), out
    except ProtocolError:
        return None


def test_every_truncation_of_every_message_is_refused(database):
    recorded = pgoutput.record(database, 3, binary=False)
    first_of_kind = {body[:1]: at for at, body in reversed(list(enumerate(recorded)))}
    assert set(first_of_kind) >= {bytes([kind]) for kind in b"BCRYIUDTMSEcbPK"}
    for at in first_of_kind.values():
        body = recorded[at]
        for length in range(min(len(body), 70)):
            with pytest.raises(ProtocolError):
                for run in pgoutput.cut([*recorded[:at], body[:length], *recorded[at + 1 :]]):
                    fold.Folder(run.payload, run.tables).fold(True)


def test_lsn_spellings():
    assert parse_lsn(" 1a / 0016b374 ") == parse_lsn("1A/16B374") == 0x1A_0016B374
    assert format_lsn(0x1A_0016B374) == "1A/16B374"
