# Sourced by the other scripts: supplies what the machine lacks, and does nothing when all is there.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
umask 022

# Under root the servers run as nobody, who may be unable to enter the checkout, so the programs live outside it.
if [ "$(id -u)" = 0 ]; then tools=/var/cache/walbeam; else tools=$PWD/.tools; fi
tools=${WALBEAM_TOOLS:-$tools}
PATH=$PWD/.venv/bin:$PATH
mkdir -p .tools
log=$PWD/.tools/prepare.log
: >"$log"

say() { echo "$*" >&2; }
have() { command -v "$1" >/dev/null; }
logged() { "$@" >>"$log" 2>&1 </dev/null; }
fail() {
    tail -n 15 "$log" >&2
    say "$*"
    exit 2
}

# from_conda NAME PACKAGE...: installs conda-forge's packages in $tools/NAME.
from_conda() {
    local prefix=$tools/$1 client
    shift
    for client in micromamba mamba conda; do
        have $client || continue
        [ -e "$prefix/.complete" ] && return
        say "Installing $* from conda-forge in $prefix"
        rm -rf "$prefix"
        logged $client create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" || break
        touch "$prefix/.complete"
        return
    done
    return 1
}

# Keeps its own package lists, so it works for any user.
private_apt() {
    mkdir -p "$tools/apt/lists/partial" "$tools/apt/archives/partial"
    logged apt-get --yes -o Debug::NoLocking=1 -o Dir::State::Lists="$tools/apt/lists" -o Dir::Cache="$tools/apt" "$@"
}

# from_debian PACKAGE: unpacks it in $tools/PACKAGE, with the dependencies that the system lacks. Nothing is installed,
# so this needs no privilege and starts no service.
from_debian() {
    local prefix=$tools/$1 archive link
    have apt-get || return
    [ -e "$prefix/.complete" ] && return
    rm -rf "$prefix" "$tools/apt/archives"
    private_apt update
    private_apt install --download-only --reinstall --no-install-recommends "$@" || return
    say "Unpacking Debian's $1 in $prefix"
    for archive in "$tools"/apt/archives/*.deb; do dpkg --extract "$archive" "$prefix" || return; done
    find "$prefix" -type l -lname '/*' | while read -r link; do
        if [ -e "$prefix$(readlink "$link")" ]; then ln -sfn "$prefix$(readlink "$link")" "$link"; fi
    done
    rm -rf "$tools/apt/archives"
    touch "$prefix/.complete"
}

# launchers PREFIX DIRECTORY PROGRAM...: writes scripts that run unpacked programs with their unpacked libraries.
launchers() {
    local directory=$2 libraries program
    libraries=$(printf '%s:' "$1"{/usr,}/lib/"$(uname -m)"-linux-gnu)
    shift 2
    mkdir -p "$directory"
    for program in "$@"; do
        rm -f "$directory/${program##*/}"
        printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "${libraries%:}" "$program" \
            >"$directory/${program##*/}"
        chmod +x "$directory/${program##*/}"
    done
}

system_install() {
    [ "$(id -u)" = 0 ] && have apt-get || return
    say "Installing Debian's $*"
    logged apt-get update
    DEBIAN_FRONTEND=noninteractive logged apt-get install --yes --no-install-recommends "$@"
}

find_python() {
    local candidate
    for candidate in python3 python3.13 python3.12 python3.11 "$tools/python/bin/python3"; do
        "$candidate" -c 'import ensurepip, os, sys, sysconfig
assert sys.version_info >= (3, 11) and os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null &&
            echo "$candidate" && return
    done
    return 1
}

need_python() {
    .venv/bin/python -c 'import pip' 2>/dev/null && return
    rm -rf .venv
    find_python >/dev/null || from_conda python python=3.12 pip || system_install python3-venv python3-dev || true
    local python
    python=$(find_python) ||
        fail "Python 3.11 or later is needed, with venv and its headers. On Debian: apt-get install python3-venv python3-dev"
    say "Creating the virtual environment .venv"
    logged "$python" -m venv .venv || fail "$python could not create .venv."
    hash -r
}

need_compiler() {
    have "${CC:-cc}" || system_install gcc libc6-dev || { from_conda compiler c-compiler && PATH=$PATH:$tools/compiler/bin; } ||
        fail "A C compiler is needed. On Debian: apt-get install gcc libc6-dev"
}

# need_walbeam [EXTRA]: installs again whenever the build or a compiled module has changed.
need_walbeam() {
    local stamp=.venv/installed${1:+-$1} state
    need_python
    state=$({
        pwd
        cat setup.py pyproject.toml
        find walbeam -name '*.pxd' | sort | while read -r types; do cat "$types" "${types%.pxd}.py"; done
        } | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$state $(compiled_modules)" ] && return
    need_compiler
    say "Installing walbeam and its dependencies in .venv (a few minutes the first time)"
    logged .venv/bin/python -m pip install --editable ".${1:+[$1]}" || fail "pip failed. Its whole output is in $log."
    echo "$state $(compiled_modules)" >"$stamp"
}

compiled_modules() { find walbeam -name '*.so' | wc -l; }

have_postgres() {
    logged .venv/bin/python -c "
from walbeam.errors import PrerequisiteError
from walbeam.demo.servers import find_programs
try:
    find_programs(${1:-})
except PrerequisiteError as error:
    raise SystemExit(error)"
}

postgres_from_conda() { from_conda "postgresql-$1-conda" "postgresql=$1" && ln -sfn "$tools/postgresql-$1-conda" ".tools/pg$1"; }

postgres_from_debian() {
    local prefix=$tools/postgresql-$1
    from_debian "postgresql-$1" "postgresql-client-$1" || return
    launchers "$prefix" "$prefix/launchers/bin" "$prefix/usr/lib/postgresql/$1"/bin/*
    ln -sfn "$prefix/launchers" ".tools/pg$1"
}

# want_postgres MAJOR: tries for that version, and goes on without it.
want_postgres() {
    have_postgres "$1" || postgres_from_conda "$1" || postgres_from_debian "$1" || say "PostgreSQL $1 is not to be had here."
}

# Any supported version will do. A wrong WALBEAM_PG_BIN is reported, not replaced.
need_postgres() {
    have_postgres && return
    if [ -z "${WALBEAM_PG_BIN:-}" ] && ! postgres_from_conda 18; then
        for major in 18 17 16 15 14; do postgres_from_debian $major && break; done
    fi
    have_postgres || fail "PostgreSQL is needed."
}

# Only the test of refusing a connection pooler needs it.
want_pgbouncer() {
    have pgbouncer || { from_debian pgbouncer && launchers "$tools/pgbouncer" .venv/bin "$tools/pgbouncer/usr/sbin/pgbouncer"; } ||
        say "PgBouncer is not to be had here."
}

have_java() {
    local major
    major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p') &&
        [ "${major:-0}" -ge 17 ]
}

java_from_debian() {
    local prefix=$tools/openjdk-$1-jre-headless
    from_debian "openjdk-$1-jre-headless" && launchers "$prefix" .venv/bin "$prefix/usr/lib/jvm/java-$1"-*/bin/java
}

# Spark needs Java 17 or later. One that is fetched goes on the virtual environment's PATH.
want_java() {
    have_java && return
    unset JAVA_HOME
    have_java && return
    { from_conda java openjdk=17 && ln -sfn "$tools/java/bin/java" .venv/bin/java; } ||
        java_from_debian 17 || java_from_debian 21 || true
    hash -r
    have_java || say "Java 17 or later is not to be had here, so the Spark runner will not work."
}
