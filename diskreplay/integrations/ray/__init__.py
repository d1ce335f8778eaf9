"""Ray: collect into one store from any node, and go between stores and Ray Data. No disk has to be shared."""

from diskreplay.integrations.ray.collecting import StoreWriter
from diskreplay.integrations.ray.reading import read_dataset
from diskreplay.integrations.ray.writing import write_dataset

__all__ = ["StoreWriter", "read_dataset", "write_dataset"]
