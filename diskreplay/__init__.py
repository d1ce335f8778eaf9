"""A replay buffer and dataset store for reinforcement learning that lives on disk."""
