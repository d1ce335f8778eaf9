"""What `derive` does with a last step whose next observation is unknown."""

import pickle

import numpy as np
import pytest

import diskreplay as dr

WHOLE = {
    "items": lambda batch: {name: values.copy() for name, values in batch.items()},
    "a loop": lambda batch: {name: batch[name].copy() for name in batch},
    "dict": dict,
    "copy": lambda batch: batch.copy(),
    "keywords": lambda batch: (lambda **arrays: arrays)(**batch),
    "a pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
}


@pytest.fixture
def ends(store):
    """Only the second episode lacks its final observation."""
    store.add_episode(np.arange(4.0), np.arange(3.0), np.full(3, -1.0), truncated=True)
    store.add_episode(np.arange(3.0), np.arange(3.0), np.full(3, -1.0), truncated=True)
    return store


def rewards(store):
    return [store.episode(position)["reward"].tolist() for position in range(store.num_episodes)]


@pytest.mark.parametrize(
    ("name", "expected"), [("action", [[0, 1, 2], [0, 1, 2]]), ("next_observation", [[1, 2, 3], [1, 2, -1]])]
)
class TestTheStepKeepsItsValueOnlyIfTheNextObservationIsRead:
    def test_by_name(self, ends, name, expected):
        ends.derive("reward", lambda batch: batch[name])
        assert rewards(ends) == expected

    @pytest.mark.parametrize("take", WHOLE.values(), ids=WHOLE)
    def test_a_function_that_takes_the_whole_batch_has_to_say_so(self, ends, take, name, expected):
        calls = []

        def function(batch):
            calls.append(len(batch["id"]))
            return take(batch)[name]

        with pytest.raises(dr.InvalidInput, match="Give `fields`"):
            ends.derive("reward", function, batch_size=2)
        assert (calls, rewards(ends)) == ([2], [[-1] * 3] * 2)

        ends.derive("reward", function, ["id", name])
        assert rewards(ends) == expected


def test_the_whole_batch_may_be_taken_once_that_step_is_trimmed_off(ends):
    ends.trim(1, 0, 2)
    ends.derive("reward", lambda batch: dict(batch)["next_observation"])
    assert rewards(ends) == [[1, 2, 3], [1, 2]]
