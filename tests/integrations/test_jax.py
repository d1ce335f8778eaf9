import numpy as np
import pytest
from counting import numbered

import diskreplay as dr

jax = pytest.importorskip("jax")
from diskreplay.integrations.jax import to_jax  # noqa: E402


def test_ids_stay_on_the_host_so_that_priorities_land_on_their_steps(store):
    numbered(store, 10, info={"task": "lift"})
    numbered(store, 10, expert=True)
    fields = ["observation", "action", "expert", "episode", "task", "row_id"]
    sampler = dr.Sampler(store, 400, seed=0, select=dr.Prioritized(alpha=1), shape=dr.Windows(2), fields=fields)
    drawn = sampler.sample()
    with pytest.raises(dr.InvalidType, match="to_jax"):
        sampler.update_priorities(jax.device_put(drawn["id"]), np.ones(400))

    batch = to_jax(drawn, jax.devices()[0])
    assert all(isinstance(batch[name], jax.Array) for name in ("observation", "action", "expert", "weight"))
    for name in "id", "episode", "row_id":
        assert type(batch[name]) is np.ndarray and batch[name].dtype == np.int64
    assert "lift" in batch["task"]
    sampler.update_priorities(batch["id"], jax.numpy.where(batch["expert"][:, 0], 1, 99))
    assert sampler.sample(5000)["expert"].mean() < 0.02


def test_integers_that_jax_would_narrow_stay_on_the_host(store):
    nanoseconds = 1_700_000_000_000_000_000
    store.add_episode(np.zeros(3), np.arange(2), stamp=np.full(2, nanoseconds))
    batch = to_jax(dr.Sampler(store, 1).sample())
    assert batch["stamp"].tolist() == [nanoseconds]
    assert isinstance(batch["action"], jax.Array)
