"""Several stores or views as one source."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData
from diskreplay.sampling import checks
from diskreplay.sampling.fill.mixed_fields import common_fields, element_orders
from diskreplay.sampling.transform import Transform
from diskreplay.sampling.workers.assignments import Assignable, announce
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import NO_REWARD, RESERVED, REWARD, keys_named
from diskreplay.store.stats import as_quantiles, statistics
from diskreplay.store.view import View, summarise
from diskreplay.tree import Key, covers, spelled_out

_STORED = {"observation", "action", "reward"}


@dataclass(frozen=True)
class Source:
    """One dataset of a `Mix`, with its own names and its own normalisation.

    Args:
        view: A store or a view.
        weight: Its weight in the mix.
        rename: The name that batches know a field or a group of fields by, in place of the stored one. The sampler's
            `fields`, shape and transforms use the new names, and so do this source's transforms.
        transforms: Run on this source's rows alone, before they are padded and joined to the others. They keep the
            keys of the batch and the shapes of its arrays.

    Example:
        ```python
        normalize = dr.Normalize(franka.stats("action"), "action")
        source = dr.Source(franka, 0.7, rename={"observation/cam0": "observation/wrist"}, transforms=[normalize])
        dr.Sampler(dr.Mix([source, (aloha, 0.3)], pad=True), 64)
        ```
    """

    view: View
    weight: float = 1.0
    _: KW_ONLY
    rename: Mapping[str, str] = field(default_factory=dict)
    transforms: Sequence[Any] = ()

    def __post_init__(self) -> None:
        checks.instance("the view of a Source", self.view, View, "a store or a view")
        rename = {old: spelled_out(new) for old, new in checks.by_field("rename", self.rename).items()}
        for old, new in rename.items():
            checks.instance(f"the new name of {old}", new, str, '"observation/wrist"')
            if covers("observation", old) != covers("observation", new) or new.split("/")[0] in RESERVED - _STORED:
                raise InvalidInput(f"{old} cannot be called {new}. Keep observations under observation, and no others.")
        object.__setattr__(self, "rename", rename)
        object.__setattr__(self, "transforms", checks.transforms(self.transforms))
        for transform in self.transforms:
            if isinstance(transform, Transform) and (transform.adds or transform.reads_stored_values):
                raise InvalidInput(f"{transform.title} works on a whole batch. Give it to the sampler instead.")


class Mix(Assignable):
    """Several stores or views, each with a weight, as one source.

    The weights become counts of rows in every batch. Where they do not divide the batch, the remainders carry over to
    the next ones. An empty source yields its share to the others, and sources may overlap.

    Batches gain `source`, the position in this list, and their ids stay distinct across stores. The stores must agree
    on the shapes of the fields that are sampled. Dtypes are widened, and an extra that one lacks reads as zeros there.
    Named elements are put in the first store's order. Other names, units or frame rates are refused.

    Args:
        sources: Each a `Source`, or a pair of a store or a view and its weight.
        pad: For different robots, which may differ in names and in rate.
            Shorter vectors are padded with zeros, and a camera or other array that a store
            lacks is all zeros. Batches gain `valid`, which is nested like them and is true on what was really stored:
            for each element of a vector, and for the whole of any other array.

    Attributes:
        sources: The views, which are fixed.
        weights: Their weights. A change holds from the next batch on or, with `Epochs`, from the next epoch.

    Example:
        ```python
        dr.Sampler(dr.Mix([(demos, 0.7), (store.online, 0.3)]), 100)
        ```
    """

    sources: Sequence[View]
    weights: list[float]
    pad = False
    parts: Sequence[Source] = ()
    fixed = ("sources", "parts", "pad")

    def __init__(self, sources: Iterable[tuple[View, float] | Source], *, pad: bool = False):
        given: list[Any] = list(sources) if isinstance(sources, Iterable) else [sources]
        pairs = [pair for pair in given if not isinstance(pair, Source)]
        if not all(isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], View) for pair in pairs):
            raise InvalidType("Mix takes pairs of a store or view and its weight, as in Mix([(a, 0.7), (b, 0.3)]).")
        self.parts = tuple(part if isinstance(part, Source) else Source(*part) for part in given)
        self.sources = tuple(part.view for part in self.parts)
        self.weights = [part.weight for part in self.parts]
        self.pad = checks.instance("pad", pad, bool, "True")

    def stats(self, name: Key | str, quantiles: Any = None) -> dict[str, Any]:
        """Like `Store.stats`, for the steps as they are drawn: each source counts by its weight, whatever its size.

        Padding does not count, and neither does a source that lacks the field.

        Raises:
            NotEnoughData: No source has steps.
        """
        name = spelled_out(name)
        quantiles = as_quantiles(quantiles)
        renamed = [own for part in self.parts for pair in part.rename.items() for own in pair]
        if any(part.transforms for part in self.parts) or any(
            covers(name, own) or covers(own, name) for own in renamed
        ):
            raise InvalidInput(
                f"a Source of this Mix renames {name} or has transforms, which these statistics would leave out. "
                "Normalise each source by its own: dr.Dataset(view, transforms=...).stats(name) gives them."
            )
        for view in self.sources:
            view.refresh()
        used = [(view, weight) for view, weight in zip(self.sources, self.weights, strict=True) if weight and len(view)]
        if not used:
            raise NotEnoughData("this Mix has no steps, so it has no statistics. Add some first.")
        fields = common_fields([view.fields for view, _ in used], partial(covers, name), self.pad)
        keys = keys_named({REWARD: NO_REWARD} | fields, name)
        stores = [(view.path, Meaning(view.attrs, view.fields)) for view in self.sources]
        orders = element_orders(stores, self.pad, keys)
        summaries = []
        for view, weight, own_orders in zip(self.sources, self.weights, orders, strict=True):
            if (view, weight) in used and (name == "reward" or view.fields.keys() & keys):
                own = summarise(view, name, quantiles is not None)
                for key, summary in own.items():
                    summary.order = own_orders.get(key)
                summaries.append((own, weight))
        return statistics(name, summaries, quantiles)

    def _checked(self, name: str, value: Any) -> Any:
        return _Weights(self, checks.weights(value, len(self.sources))) if name == "weights" else value

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.weights = state["weights"]


class _Weights(list[float]):
    """A list that tells workers when one of its weights is assigned. It is pickled as a plain one."""

    def __init__(self, mix: Mix, weights: list[float]):
        super().__init__(weights)
        self._mix = weakref.ref(mix)

    def __setitem__(self, position: Any, weight: Any) -> None:
        super().__setitem__(position, weight)
        if any(self):  # else the next one is about to be raised
            announce(self._mix(), "weights", list(map(float, self)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)
