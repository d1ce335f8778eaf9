"""The second stage of a batch: from its items to addresses, and from those to arrays."""
