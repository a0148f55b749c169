"""Says how to repeat a failure."""

import textwrap


def describe_failure(seed, setting, case, failure):
    """The failure, and a script of the case for psql, in the order in which its parts run."""
    history = "\n".join(";\n".join(statements) + ";" for statements in case.transactions())
    run = f"walbeam run --publication {case.name} --until now {' '.join(setting.options)}"
    on_source = f"{setting.source_sql()}\n{case.source_sql()}"
    on_target = f"{setting.target_sql()}\n{case.target_sql()}"
    parts = {
        f"Seed {seed}, case {case.number}: {failure.strip()}": "",
        f"On the publisher, {setting.publisher} in {setting.encodings[0]}:": on_source,
        f"On the target, {setting.target} in {setting.encodings[1]}:": on_target,
        f"Copy with: {run}": case.respelled and f"-- On the target:\n{case.respelling_sql()}",
        f"On the publisher, while walbeam is {'running' if setting.live else 'stopped'}:": history,
        "Run walbeam again.": "",
    }
    return "\n".join(f"{textwrap.indent(title, '-- ')}\n{sql or ''}".strip() for title, sql in parts.items())
