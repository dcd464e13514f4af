"""Why a unit is not active, or an action failed."""

from collections.abc import Iterator
from contextlib import contextmanager


class Problem(Exception):
    """Something for the operator to mend. Its text gives the cause and the remedy, and no secret."""


class Pending(Problem):
    """Something that Juju or another unit will bring."""


@contextmanager
def noting(problems: list[Problem]) -> Iterator[None]:
    """For a step whose failure must not hold up the next."""
    try:
        yield
    except Problem as problem:
        problems.append(problem)
