"""How long jobs tell their caller how far they are."""

from collections.abc import Callable

Progress = Callable[[int, int | None], None]
"""Called with the amount done so far and the total, or None while the total is unknown."""


def silent(done: int, total: int | None) -> None:
    """Report nothing."""
