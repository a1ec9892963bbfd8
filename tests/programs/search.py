"""Running drawn programs until one fails, and shrinking that one."""

import collections

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from tests.programs.jobs import Jobs
from tests.programs.strategies import listing, programs


def search(server, jobs, count, random_seed, shrinks=True):
    """Return how many programs had each outcome, or raise an `AssertionError` that lists one."""
    outcomes = collections.Counter()

    @seed(random_seed)
    @settings(
        max_examples=count,
        phases=[Phase.generate, *[Phase.shrink] * shrinks],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(programs(jobs))
    def check(program):
        try:
            outcomes[living.check(program)] += 1
        except AssertionError as error:
            raise AssertionError(f"{error}\n{listing(program)}") from None

    with Jobs(server) as living:
        check()
    return outcomes
