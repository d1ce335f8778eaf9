"""Whether a step continues its episode. Every way of adding asks here, in Python or from a kernel."""


def goes_on(steps: int, has_jumped: bool, by_flags: bool) -> bool:
    """Whether a step belongs to the episode of the step that its source added last.

    Args:
        steps: How many steps that episode has, or 0 if a flag or a cut has ended it.
        has_jumped: The step's observation differs, in any bit, from the next observation of that last step.
        by_flags: The store was opened with `continuity="flags"`.
    """
    return steps > 0 and (by_flags or not has_jumped)


def distance_back(new_episode: int, last_episode: int, steps: int) -> int:
    """How many ids before a new episode lies the one that it follows, or 0 if it follows none.

    It follows its source's last episode if a flag ended that. After a cut, `last_episode` is -1.
    """
    return new_episode - last_episode if steps == 0 and last_episode >= 0 else 0
