"""Draws the cases, and the setting that a batch of them shares. The same seed gives the same draw."""

import random
from dataclasses import dataclass, replace

from tests.differential import column_types
from tests.differential.case import LAYOUTS, Case, Change, Column, Side
from tests.differential.column_types import CHARACTERS, INTEGER, LONG_KEY, NOT_UNICODE, TEXT, TYPES

# What `--avoid` can leave out, so that one known fault does not bury the others.
TRAITS = ("leaf-identity", "equal-values", "raw-bytes", "user-cast")
_NAMES = ("v{}", "v{}", '"V {}"', '"a""b%{}"', '"$1.{}"')
_CHANGES = {
    "insert": 6,
    "update": 7,
    "delete": 3,
    "delete one": 2,
    "change key": 2,
    "shift keys": 1,
    "respell key": 1,
    "move": 2,
    "truncate": 0.4,
    "savepoint": 1,
    "undo": 1.5,
}
_TARGET_EXTRAS = (
    "create index on {0} (p)",
    "create index on {0} ({1})",
    "create index on {0} (p, {1} desc)",
    "create index on {0} ((p + 1)) where p > 2",
    "create index on {0} using hash (p)",
    "alter table {0} add own text not null default 'mine'",
    "alter table {0} add absent point",
    "alter table {0} add doubled int generated always as (p * 2) stored",
    "analyze {0}",
)


@dataclass(frozen=True)
class Setting:
    """What the cases of one batch have in common."""

    publisher: int
    target: int
    encodings: tuple[str, str]
    icu: tuple[bool, bool]
    binary: bool  # only types that let walbeam use the binary format
    user_cast: bool
    live: bool  # walbeam runs during the history, instead of finding it as a backlog
    options: tuple[str, ...]
    avoided: frozenset[str]

    def source_sql(self):
        return "\n".join([column_types.DEFINITIONS, *[column_types.NOCASE] * self.icu[0]])

    def target_sql(self):
        optional = [column_types.NOCASE] * self.icu[1] + [column_types.USER_CAST] * self.user_cast
        return "\n".join([column_types.DEFINITIONS, *optional])


def draw_setting(seed, batch, publishers, targets, has_icu, avoided=frozenset()):
    rng = random.Random(f"{seed} batch {batch}")
    majors = rng.choice(publishers), rng.choice(targets)
    pairs = [pair for pair in CHARACTERS if pair not in NOT_UNICODE or "raw-bytes" not in avoided]
    encodings = rng.choice(pairs) if rng.random() < 0.5 else ("UTF8", "UTF8")
    return Setting(
        *majors,
        encodings,
        icu=tuple(has_icu(major) and encoding == "UTF8" for major, encoding in zip(majors, encodings, strict=True)),
        binary=rng.random() < 0.4,
        user_cast=rng.random() < 0.2 and "user-cast" not in avoided,
        live=rng.random() < 0.4,
        options=("--streaming", rng.choice(["parallel", "on", "off"]), "--writers", rng.choice("124")),
        avoided=frozenset(avoided),
    )


def draw_case(seed, number, setting):
    rng = random.Random(f"{seed} case {number}")
    source, target, via_root = _sides(rng, setting)
    inserts_only = source.key == "none" and rng.random() < 0.15
    can_narrow = setting.publisher >= 15 and (via_root or source.layout == "plain")
    row_filter = rng.choice(["p < 3", "p % 2 = 0", "p <> 1"]) if can_narrow and rng.random() < 0.25 else ""
    is_full = source.full_root or source.full_leaves
    is_plain = source.layout == target.layout == "plain"

    keys = [_column(rng, setting, f"k{place}", "key") for place in range(rng.choice([1, 1, 1, 2]))]
    values = [_column(rng, setting, rng.choice(_NAMES).format(place), "value") for place in range(rng.randint(0, 5))]
    # A row filter can make an INSERT of an UPDATE, which lacks the unchanged TOAST values outside the identity.
    if rng.random() < 0.35 and (not row_filter or (source.full_leaves and source.full_root)):
        values.append(Column("body", TEXT, "text", "text", "toast"))
    if is_plain and source.key != "none" and rng.random() < 0.25:
        values.append(Column("u", INTEGER, "int", "int", "unique"))
    if can_narrow and not is_full and rng.random() < 0.25:
        values = [replace(column, target_type="") if rng.random() < 0.4 else column for column in values]
    columns = [*keys, *values, *(Column(name, INTEGER, "int", "int", "fixed") for name in "np")]
    rng.shuffle(columns)

    key = [column.name for column in keys] + ["p"] * bool(row_filter or not is_plain or rng.random() < 0.2)
    history = tuple(_transaction(rng, [column.name for column in values]) for _ in range(rng.randint(3, 9)))
    copied = rng.choice([0, 5, 30, 30, 200])
    case = Case(
        number, tuple(columns), tuple(key), source, target, via_root, row_filter, inserts_only, False, copied, history
    )
    # Only the native subscriber can judge such a case, and among equal rows its choice is arbitrary.
    may_respell = case.suits_native and source.key != "none" and source.full_root == source.full_leaves
    if may_respell and rng.random() < 0.3 and "equal-values" not in setting.avoided:
        respelled = replace(case, respelled=True)
        return respelled if respelled.respelling_sql() else case
    return case


def _sides(rng, setting):
    layout = rng.choice([*LAYOUTS]) if rng.random() < 0.45 else "plain"
    via_root = rng.random() < 0.6
    key = rng.choice(["primary", "primary", "primary", "index", "none"])
    full_root = full_leaves = key == "none" or rng.random() < 0.25
    if layout != "plain" and key != "none" and rng.random() < 0.3 and "leaf-identity" not in setting.avoided:
        full_root = not full_leaves
    source = Side(layout, key, full_root, full_leaves)

    if layout == "plain" or via_root:
        layout = rng.choice([*LAYOUTS]) if rng.random() < 0.35 else "plain"
    keyless = key == "none" or (full_root and full_leaves and rng.random() < 0.5)
    extras = tuple(rng.sample(_TARGET_EXTRAS, rng.choice([0, 0, 1, 3])))
    target_key = "none" if keyless else rng.choice(["primary", "primary", "index"])
    return source, Side(layout, target_key, reverse=rng.random() < 0.5, extras=extras), via_root


def _column(rng, setting, name, role):
    oldest = min(setting.publisher, setting.target)
    usable = [t for t in TYPES if t.since <= oldest and (t.binary or not setting.binary) and (t.key or role != "key")]
    kind = rng.choice(usable + [INTEGER, TEXT] * 4)
    if role == "key" and rng.random() < 0.03:
        kind = LONG_KEY
    stored_as = [sql for sql in kind.stored_as if sql != "varchar(5)" or "equal-values" not in setting.avoided]
    types = [kind.sql, rng.choice(stored_as) if stored_as and not setting.binary and rng.random() < 0.3 else kind.sql]
    if kind.textual:
        kind = replace(kind, values=kind.values + CHARACTERS[setting.encodings])
        if types[0] == types[1] and rng.random() < 0.5:
            collations = [
                rng.choice(['"C"', '"POSIX"', *["nocase", "nocase", '"und-x-icu"'] * icu]) for icu in setting.icu
            ]
            types = [f"{kind.sql} collate {collation}" for collation in collations]
            kind = replace(kind, respelled="upper({})" if role == "key" else "")
    return Column(name, kind, *types, role)


def _transaction(rng, value_names):
    """Most changes hit the same few rows. One of 500 rows is enough for the publisher to stream its transaction."""
    changes = []
    for kind in rng.choices([*_CHANGES], _CHANGES.values(), k=rng.choice([1, 1, 2, 4, 7])):
        count = rng.choices([1, 3, 40, 500], [8, 4, 5, 1])[0]
        names = tuple(name for name in value_names if rng.random() < 0.5)
        changes.append(Change(kind, rng.randrange(8), count, rng.randrange(60), names))
    return tuple(changes)
