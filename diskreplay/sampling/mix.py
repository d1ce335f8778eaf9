"""Several stores or views as one source."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from diskreplay.errors import FixedSetting, InvalidType, NotEnoughData
from diskreplay.sampling import checks
from diskreplay.sampling.fill.mixed_fields import common_fields, element_orders
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import NO_REWARD, REWARD, keys_named
from diskreplay.store.stats import as_quantiles, statistics
from diskreplay.store.view import View, summarise
from diskreplay.tree import Key, covers, spelled_out


class Mix:
    """Several stores or views, each with a weight, as one source.

    The weights become counts of rows in every batch. Where they do not divide the batch, the remainders carry over to
    the next ones. An empty source yields its share to the others, and sources may overlap.

    Batches gain `source`, the position in this list, and their ids stay distinct across stores. The stores must agree
    on the shapes of the fields that are sampled. Dtypes are widened, and an extra that one lacks reads as zeros there.
    Named elements are put in the first store's order. Other names, units or frame rates are refused.

    Args:
        sources: Pairs of a store or a view and its weight.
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

    def __init__(self, sources: Iterable[tuple[View, float]], *, pad: bool = False):
        pairs: list[Any] = list(sources) if isinstance(sources, Iterable) else [sources]
        if not all(isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], View) for pair in pairs):
            raise InvalidType("Mix takes pairs of a store or view and its weight, as in Mix([(a, 0.7), (b, 0.3)]).")
        self.sources = tuple(source for source, _ in pairs)
        self.weights = [weight for _, weight in pairs]
        self.pad = checks.instance("pad", pad, bool, "True")

    def stats(self, name: Key | str, quantiles: Any = None) -> dict[str, Any]:
        """Like `Store.stats`, for the steps as they are drawn: each source counts by its weight, whatever its size.

        Padding does not count, and neither does a source that lacks the field.

        Raises:
            NotEnoughData: No source has steps.
        """
        name = spelled_out(name)
        quantiles = as_quantiles(quantiles)
        for view in self.sources:
            view.refresh()
        used = [(view, weight) for view, weight in zip(self.sources, self.weights, strict=True) if weight and len(view)]
        if not used:
            raise NotEnoughData("this Mix has no steps, so it has no statistics. Add some first.")
        fields = common_fields([view.fields for view, _ in used], partial(covers, name), self.pad)
        keys = keys_named({REWARD: NO_REWARD} | fields, name)
        stores = [(view.path, Meaning(view.attrs, view.fields)) for view in self.sources]
        orders = element_orders(stores, partial(covers, name), self.pad)
        summaries = []
        for view, weight, own_orders in zip(self.sources, self.weights, orders, strict=True):
            if (view, weight) in used and (name == "reward" or view.fields.keys() & keys):
                own = summarise(view, name, quantiles is not None)
                for key, order in own_orders.items():
                    own[key].order = order
                summaries.append((own, weight))
        return statistics(name, summaries, quantiles)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pad" and "pad" in vars(self):
            raise FixedSetting("whether a Mix pads is fixed. Make another Mix and sampler.")
        if name == "sources" and "sources" in vars(self):
            raise FixedSetting("the sources of a Mix are fixed. Set a weight to 0, or make another Mix and sampler.")
        if name == "weights":
            value = checks.weights(value, len(self.sources))
        super().__setattr__(name, value)
