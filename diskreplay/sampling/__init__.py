"""Choosing rows, shaping them into batches and transforming them."""
