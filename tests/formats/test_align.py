import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr

TIMES = st.lists(st.integers(0, 40), min_size=1, max_size=15).map(sorted)


@given(TIMES, TIMES, st.sampled_from([0, 1_700_000_000 * 10**9]))
def test_a_tick_takes_the_latest_value_at_or_before_it(ticks, times, origin):
    ticks, times = [origin + tick for tick in ticks], [origin + time for time in times]
    streams = {"clock": (ticks, ticks), "other": (times, range(len(times)))}
    kept = [tick for tick in ticks if tick >= times[0]]
    if not kept:
        with pytest.raises(dr.InvalidInput, match="other begins at"):
            dr.align(streams, "clock")
        return
    rows = dr.align(streams, "clock")
    assert rows["clock"].tolist() == kept
    assert rows["other"].tolist() == [sum(time <= tick for time in times) - 1 for tick in kept]


def test_a_rate_ticks_from_when_every_stream_has_begun():
    rows = dr.align({"a": (np.arange(9) / 4, np.eye(9)), "b": ([0.5, 1.25], ["x", "y"])}, clock=2)
    assert rows["a"].argmax(axis=1).tolist() == [2, 4, 6, 8]
    assert rows["b"].tolist() == ["x", "x", "y", "y"]


def test_a_value_may_be_as_old_as_the_tolerance_and_no_older():
    streams = {"cam": ([0.35, 0.4, 0.5], [0, 1, 2]), "force": ([0.3, 0.35], [7, 8])}
    with pytest.raises(dr.InvalidInput, match=r"at 1 of 3 ticks, force is older .* 0\.5, it is 0\.15 old"):
        dr.align(streams, "cam", tolerance=0.05)
    assert dr.align(streams, "cam", {"force": 0.15, "*": 0})["force"].tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    ("stream", "options", "message"),
    [
        (([0, 2, 1], [0, 0, 0]), {}, "run backwards at row 2"),
        (([0, np.nan], [0, 0]), {}, "not all finite"),
        (([0, 1], [0]), {}, "a row for each"),
        (([], []), {}, "at least one time"),
        (np.zeros(3), {}, "not a pair"),
        (([0], [0]), {"clock": "b"}, "b is not among a"),
        (([0], [0]), {"clock": 0}, "a rate in Hz"),
        (([0, 10**9], [0, 0]), {"clock": 30}, "unit of the times"),
        (([0], [0]), {"tolerance": -1}, "Give seconds"),
        (([0], [0]), {"tolerance": {"b": 1}}, "names b"),
    ],
)
def test_bad_input_is_refused(stream, options, message):
    with pytest.raises(dr.InvalidInput, match=message):
        dr.align({"a": stream}, **{"clock": "a"} | options)
