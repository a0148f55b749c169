"""The differential test: walbeam and PostgreSQL's own subscriber follow one publisher through drawn cases.

    python -m tests.differential --seed 1 --cases 2000

The publisher's rows judge each case in which the target should mirror them, and the native subscriber the others.
To repeat a case, keep the other options and add --only. $WALBEAM_PG_BIN_<major> adds a version.
"""

import sys
import time

import click

from tests.differential.batch import Outcome, Servers, installed_majors, run_batch, shrink
from tests.differential.draw import TRAITS, draw_case, draw_setting
from tests.differential.report import describe_failure

BATCH = 50


@click.command(help=__doc__)
@click.option("--seed", default=1, show_default=True)
@click.option("--cases", "count", default=200, show_default=True)
@click.option("--first", default=0, help="The number of the first case, to go on with an earlier run.")
@click.option("--only", type=int, multiple=True, help="Run just this case. Repeatable.")
@click.option("--publisher", "publishers", type=int, multiple=True, help="A major version.  [default: all installed]")
@click.option("--target", "targets", type=int, multiple=True, help="Likewise.")
@click.option("--avoid", type=click.Choice(TRAITS), multiple=True, help="Do not draw this. Repeatable.")
@click.option("--shrink", "to_shrink", default=1, show_default=True, help="How many failures to cut down.")
@click.option("--verbose", is_flag=True, help="Also show where the native subscriber fails or is wrong.")
def main(seed, count, first, only, publishers, targets, avoid, to_shrink, verbose):
    numbers, majors, total = only or range(first, first + count), installed_majors(), Outcome()
    with Servers() as servers:
        for batch in sorted({number // BATCH for number in numbers}):
            started = time.monotonic()
            setting = draw_setting(seed, batch, publishers or majors, targets or majors, servers.has_icu, avoid)
            cases = {number: draw_case(seed, number, setting) for number in numbers if number // BATCH == batch}
            outcome = run_batch(servers, setting, list(cases.values()))
            total.add(outcome)
            print(
                f"Cases {min(cases)} to {max(cases)}, from {setting.publisher} to {setting.target},",
                f"{' to '.join(setting.encodings)}: {len(outcome.failures)} failed, {time.monotonic() - started:.1f} s",
                flush=True,
            )
            for number, fault in outcome.native_faults.items() if verbose else ():
                print(f"The native subscriber in case {number}: {fault}")
            for number, failure in outcome.failures.items():
                case = cases[number]
                if (to_shrink := to_shrink - 1) >= 0:
                    simpler, its_failure = shrink(servers, setting, case)
                    case, failure = (simpler, its_failure) if its_failure else (case, failure)
                print(describe_failure(seed, setting, case, failure), end="\n\n", flush=True)
    print(f"Seed {seed}: {len(numbers)} cases,", ", ".join(f"{value} {name}" for name, value in total.counts.items()))
    print(f"The native subscriber failed or was wrong in {sorted(total.native_faults)}.")
    print(f"walbeam failed in {sorted(total.failures)}.")
    sys.exit(bool(total.failures))


if __name__ == "__main__":
    main()
