"""The first stage of a batch: which items there are, and choosing among them."""
