"""Options and bad input. Cases that need no server run in this process."""

import json
import re
import signal
import socket
from pathlib import Path

import click
import pytest

from tests.support import wait_for
from walbeam.cli import walbeam as group
from walbeam.cli.config import read_config
from walbeam.cli.run import run
from walbeam.options import Streaming
from walbeam.pipelines.commands.status import Status

ROOT = Path(__file__).parents[2]
MANUAL = ROOT / "docs" / "commands.md"
SERVERS = ("--source", "dbname=a", "--target", "dbname=b")


def parsed(*arguments):
    return run.make_context("run", [str(argument) for argument in arguments], click.Context(group)).params


@pytest.mark.parametrize("name", group.commands)
def test_each_command_has_an_example_and_the_manual_has_all_its_options(name):
    command, manual = group.commands[name], MANUAL.read_text()
    assert re.search(rf"Example:\s+walbeam {name}\b", command.get_help(click.Context(command)))
    assert f"\n## `{name}" in manual
    options = [option for option in command.params if isinstance(option, click.Option)]
    assert all(option.help for option in options)
    flags = [flag for option in options for flag in option.opts + option.secondary_opts]
    assert [flag for flag in flags if not re.search(rf"`{flag}[ `]", manual)] == []


def test_the_manual_has_every_status_key_and_metric():
    metrics = re.findall(r'yield (gauge|counter)\("(\w+)"', (ROOT / "walbeam/cli/metrics.py").read_text())
    names = [f"walbeam_{name}{'_total' * (kind == 'counter')}" for kind, name in metrics]
    assert names
    assert [name for name in [*names, *Status.__annotations__] if f"`{name}`" not in MANUAL.read_text()] == []


def test_the_manuals_configuration_file_is_valid(tmp_path):
    (tmp_path / "a.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    assert parsed("--config", tmp_path / "a.toml")["on_conflict"] == ("update_missing=apply",)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    lines = ['source = "dbname=a"', 'target = "dbname=b"', 'name = "filed"', 'publication = ["one", "twö"]']
    lines += ["Max_Sync_Workers = 5", "spill-after = 4096", "streaming = false", "two_phase = true"]
    lines += ["no-copy-data = true", 'runner = "Spark"', "[on_conflict]", 'update_missing = "apply"']
    path = tmp_path / "windows.toml"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    wanted = {
        "name": "filed",
        "publication": ("one", "twö"),
        "max_sync_workers": 5,
        "spill_after": 4096,
        "streaming": Streaming.OFF,
        "two_phase": True,
        "failover": None,
        "copy_data": False,
        "runner": "spark",
        "on_conflict": ("update_missing=apply",),
    }
    assert parsed("--config", path).items() >= wanted.items()
    monkeypatch.setenv("WALBEAM_CONFIG", str(path))
    monkeypatch.setenv("WALBEAM_NAME", "exported")
    assert parsed()["name"] == "exported"
    given = parsed("--name", "typed", "--copy-data", "--publication", "three")
    assert (given["name"], given["copy_data"], given["publication"]) == ("typed", True, ("three",))
    assert group.commands["status"].make_context("status", [], click.Context(group)).params["target"] == "dbname=b"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"writer = 2", "unknown key 'writer'. Did you mean 'writers'"),
        (b"force = true", "unknown key 'force'"),
        (b"[walbeam]\nwriters = 2", "in no section"),
        (b"writers = 2.5", "wrong value for writers"),
        (b"writers = true", "wrong value for writers"),
        (b"name = ['a', 'b']", "give one value"),
        (b"change_log = true", "give one value"),
        (b"streaming = 'fast'", "Use one of: off, on, auto, parallel"),
        (b"spill_dir = 'a'\nspill-dir = 'b'", "twice"),
        (b"streaming = on", "not valid TOML.*line 1"),
        ("writers = 2".encode("utf-16"), "Save it as UTF-8"),
        (None, "Cannot read"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, complaint):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(click.UsageError, match=complaint):
        read_config(str(tmp_path / "a.toml"), run.params)


def test_streaming_spellings():
    spellings = {
        "off": "OFF False no 0",
        "on": "On file TRUE yes 1",
        "parallel": "Parallel apply WRITER",
        "auto": "Auto",
    }
    for mode, words in spellings.items():
        assert {parsed(*SERVERS, "--streaming", f" {word} ")["streaming"] for word in words.split()} == {mode}


def test_the_more_cautious_of_the_stored_and_the_given_mode_wins(pair):
    pair.create("create table t (id int primary key)")
    running = pair.walbeam.start("--streaming", "Writer")
    running.wait_for_log("streaming parallel")
    assert pair.walbeam("set", "Streaming", "=", "FILE").stdout == "streaming = on\n"
    running.wait_for_log("streaming on")
    assert "Use one of" in pair.walbeam("set", "streaming=fast", expect=2).stderr
    assert "streaming or publication" in pair.walbeam("set", "writers=2", expect=2).stderr
    pair.walbeam("set", "streaming=default")
    running.wait_for_log("streaming parallel", times=2)


def test_bad_input_gets_the_cause_and_the_fix_and_leaves_no_slot(pair):
    pair.create("create table t (id int primary key)")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cases = [
            (["--source", pair.source.dsn_with(port=closed.getsockname()[1])], "Cannot connect to the publisher"),
            (["--target", pair.target.dsn_with(password="wrong")], "password authentication failed"),
            (["--target", pair.source.dsn], "the same database"),
            (["--target", " "], "--target is not a valid connection string"),
            (["--publication", "typo"], "no publication named typo. It has: pub"),
            (["--writer", "2"], "Did you mean.*--writers"),
            (["--writers", "0"], "--writers must be from 1"),
            (["--until", "soon"], "`now` or an LSN .* not 'soon'"),
            (["--spill-dir", ""], "--spill-dir is empty"),
            (["--spill-after", "lots"], "like 64kB"),
            (["--name", "my shop"], "letters, digits and underscores"),
        ]
        for options, complaint in cases:
            (line,) = pair.walbeam("run", "--log-format", "json", *options, expect=2).stderr.splitlines()
            assert re.search(complaint, json.loads(line)["message"])
    assert pair.source.slots() == []


@pytest.mark.parametrize("command", ["check", "status", "verify", "run"])
def test_ctrl_c_while_a_server_does_not_answer(walbeam, command):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        dsn = f"host=127.0.0.1 port={mute.getsockname()[1]} connect_timeout=600"
        running = walbeam.spawn(command, "--source", dsn, "--target", dsn, "--log-format", "json")
        mute.settimeout(60)
        with mute.accept()[0]:
            wait_for(lambda: running.process.send_signal(signal.SIGINT) or not running.alive, interval=1)
    assert [json.loads(line)["message"] for line in running.wait(expect=1).stderr.splitlines()] == ["Interrupted."]
