"""What takes a batch through its stages, for one store or several."""
