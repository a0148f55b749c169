import shutil
import subprocess

import pytest

from walbeam.errors import PrerequisiteError
from walbeam.io.copy.ranges import RANGE_PAGES
from walbeam.io.postgres.connections import UnreachableError, connect, parse_dsn

SECRET = "hunter2"


def setting(dsn, name):
    with connect(dsn, "target", "test") as connection:
        return {option.keyword.decode(): option.val for option in connection.pgconn.info}[name].decode()


def service_section(name, database, **more):
    values = {"host": "127.0.0.1", "port": database.server.port, "dbname": database.name, "user": "postgres", **more}
    return "".join([f"[{name}]\n", *(f"{key}={value}\n" for key, value in values.items())])


def test_passwords_come_from_where_libpq_looks(database, tmp_path, monkeypatch):
    server, url = database.server, f"postgresql://postgres@127.0.0.1:{database.server.port}/{database.name}"
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
    with pytest.raises(UnreachableError, match="no password supplied"):
        setting(url, "dbname")
    assert setting(url.replace("@", f":{server.password}@"), "dbname") == database.name
    with monkeypatch.context() as patch:
        patch.setenv("PGPASSWORD", server.password)
        assert setting(url, "dbname") == database.name
    (tmp_path / "pgpass").touch(0o600)
    (tmp_path / "pgpass").write_text(f"127.0.0.1:{server.port}:{database.name}:postgres:{server.password}\n")
    assert setting(url, "dbname") == database.name


def test_a_service_file_comes_before_the_environment_and_walbeams_defaults(database, tmp_path, monkeypatch):
    own = {"password": database.server.password, "keepalives_idle": 77, "connect_timeout": 33}
    (tmp_path / "services").write_text(service_section("shop", database, **own))
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGHOST", str(tmp_path) + ",127.0.0.1")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "44")
    names = ("keepalives_idle", "connect_timeout", "keepalives_count", "host")
    assert [setting("service=shop", name) for name in names] == ["77", "33", "4", "127.0.0.1"]
    assert setting("postgresql://?service=shop&keepalives_idle=55", "keepalives_idle") == "55"
    assert setting(database.dsn, "connect_timeout") == "44"
    with pytest.raises(UnreachableError, match='service "typo" not found'):
        setting("service=typo", "host")
    monkeypatch.setenv("PGSERVICE", "shop")
    assert setting("user=postgres", "keepalives_idle") == "77"


@pytest.mark.parametrize(
    "dsn",
    [
        f"postgresql://me:p@{SECRET}@db/shop",
        f"postgresql://me:p@{SECRET}/x@db/sh%40p",
        f"postgresql://me:12/{SECRET}@db/shop",
        f"postgresql://me:{SECRET}%zz@db/shop",
        f"postgresql://me:{SECRET}/shop",
        f"postgresql://db/shop&password={SECRET}",
        f"postgresql+psycopg://me:{SECRET}@db/shop",
        f"jdbc:postgresql://db/shop?password={SECRET}",
        f"me:{SECRET}@db/shop",
        f"host=postgresql://me:{SECRET}@db/shop",
        f"host=db;user=me;Password={SECRET}",
        f"host=db user= password={SECRET}",
        f"host=db password=my {SECRET}",
        f"host=db password='{SECRET}",
        f"host=db password={SECRET}\udcff",
    ],
    ids=ascii,
)
def test_a_malformed_string_is_refused_without_being_quoted(dsn):
    with pytest.raises(PrerequisiteError, match="--source is not a valid") as caught:
        parse_dsn(dsn, "publisher")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "dsn",
    ["postgres://me%40corp:p%40ss%2F@db:5,db2:6/shop?user=me@corp", "user=me@corp password='a password=b' dbname=shop"],
)
def test_unusual_strings_are_accepted(dsn):
    assert parse_dsn(dsn, "target").items() >= {"user": "me@corp", "dbname": "shop"}.items()


def test_a_password_in_the_wrong_place_is_not_echoed(pair):
    pair.create("create table t (id int primary key)")
    pair.walbeam.secrets.append(SECRET)
    url = f"postgresql://me:{SECRET}@db/shop"
    pair.walbeam(url, expect=2)
    pair.walbeam("status", "--source", "host=db", "password=my", SECRET, expect=2)
    pair.walbeam("status", "--name", url, expect=2)
    verbose = pair.walbeam.spawn("status", "--name", url, "--verbose")
    assert verbose.process.wait() == 2
    assert "Traceback" in verbose.log
    assert SECRET not in verbose.log
    pair.walbeam("check", "--publication", f"host=db password={SECRET}", expect=2)
    pair.walbeam("status", "--target", pair.target.dsn_with(password=SECRET), expect=2)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_copy_and_a_stream_over_verified_tls_with_scram(make_server, make_pair, tmp_path):
    server = make_server()
    key, certificate = server.data_directory / "server.key", server.data_directory / "server.crt"
    request = "req -x509 -nodes -days 2 -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    key.chmod(0o600)
    server.give(key)
    server.give(certificate)
    (server.data_directory / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
    server.configure({"ssl": "on", "log_statement": "all"})
    server.restart()

    pair = make_pair(server, server)
    pair.create("create table t (id int primary key, note text) with (fillfactor = 10)")
    pair.target.sql("alter table t reset (fillfactor)")
    pair.source.sql("insert into t select g, repeat('x', 500) from generate_series(1, %s) g", [2 * RANGE_PAGES])
    strict = {"sslmode": "verify-full", "sslrootcert": certificate, "channel_binding": "require"}
    (tmp_path / "services").write_text(service_section("shop", pair.source, **strict))
    (tmp_path / "pgpass").touch(0o600)
    (tmp_path / "pgpass").write_text(f"127.0.0.1:{server.port}:*:postgres:{server.password}\n")
    query = "&".join(f"{name}={value}" for name, value in strict.items())
    pair.walbeam.env |= {
        "PGSERVICEFILE": tmp_path / "services",
        "PGPASSFILE": tmp_path / "pgpass",
        "WALBEAM_SOURCE": "service=shop",
        "WALBEAM_TARGET": f"postgresql://postgres@127.0.0.1:{server.port}/{pair.target.name}?{query}",
    }
    pair.walbeam("check")
    assert "no encryption" in pair.walbeam("check", "--source", "service=shop sslmode=disable", expect=2).stdout

    run = pair.walbeam.start()
    run.wait_for_log("Following from")
    assert "ctid >=" in server.log()
    pair.source.each(
        "update t set note = (select string_agg(md5(g::text), '') from generate_series(1, 50000) g) where id = 1",
        "update t set note = md5(id::text) || note where id > 1",
        "delete from t where id = 2",
    )
    pair.wait_equal()
    pair.source.sql("select pg_terminate_backend(active_pid) from pg_replication_slots")
    pair.source.sql("insert into t values (0, 'after a reconnect')")
    pair.wait_equal()
    run.stop()
    pair.walbeam("verify")
