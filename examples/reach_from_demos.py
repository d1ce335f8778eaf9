"""Learn to reach from demonstrations: import them, train on chunks of relative actions, and measure the success rate.

    pip install ".[torch]"
    python examples/reach_from_demos.py reach

An arm with two joints has to bring its tip to a target. An action is the angles that its joints are to move to, as on
most real arms. The demonstrations are scripted, and saved as another program would save them.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

import diskreplay as dr

STEPS = 32
CHUNK = 8
"""The policy predicts so many actions, and the arm follows half of them before it asks again."""
TOLERANCE = 0.1
"""An episode succeeds if the tip ends this near to the target. Each of the arm's two links is 1 long."""


def tip_of(joints: np.ndarray) -> np.ndarray:
    angles = joints.cumsum(-1)
    return np.stack([np.cos(angles).sum(-1), np.sin(angles).sum(-1)], -1)


def poses(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.uniform([-1, 0.5], [1, 2.3], (count, 2)).astype(np.float32)


def move(joints: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The motors are limited in speed, and a little noisy."""
    return (joints + (action - joints).clip(-0.15, 0.15) + rng.normal(0, 0.005, joints.shape)).astype(np.float32)


def demonstrate(path: Path, episodes: int, rng: np.random.Generator) -> None:
    joints, goal = poses(rng, episodes), poses(rng, episodes)
    observations, actions = [], []
    for _ in range(STEPS):
        observations.append(np.concatenate([joints, tip_of(goal)], -1))
        actions.append(joints + (0.3 * (goal - joints)).clip(-0.15, 0.15))
        joints = move(joints, actions[-1], rng)
    np.savez(
        path,
        observations=np.stack(observations, 1).reshape(-1, 4),
        actions=np.stack(actions, 1).reshape(-1, 2),
        terminals=np.arange(episodes * STEPS) % STEPS == STEPS - 1,
    )


class Policy(torch.nn.Module):
    """From the joints and the target to a chunk of actions, each relative to where the joints are now."""

    def __init__(self, observed: dict[str, Any], acted: dict[str, Any]):
        super().__init__()
        self.observed = [torch.tensor(observed[name], dtype=torch.float32) for name in ("mean", "std")]
        self.acted = [torch.tensor(acted[name], dtype=torch.float32) for name in ("mean", "std")]
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 128),
            torch.nn.GELU(),
            torch.nn.Linear(128, 128),
            torch.nn.GELU(),
            torch.nn.Linear(128, CHUNK * 2),
            torch.nn.Unflatten(1, (CHUNK, 2)),
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        mean, std = self.observed
        scaled = self.layers((observation - mean) / std)
        mean, std = self.acted
        return mean + std * scaled


@torch.no_grad()
def success_rate(policy: Policy, rng: np.random.Generator, episodes: int = 500) -> float:
    joints, target = poses(rng, episodes), tip_of(poses(rng, episodes))
    for _ in range(STEPS // (CHUNK // 2)):
        chunk = joints[:, None] + policy(torch.from_numpy(np.concatenate([joints, target], -1))).numpy()
        for step in range(CHUNK // 2):
            joints = move(joints, chunk[:, step], rng)
    return float((np.linalg.norm(tip_of(joints) - target, axis=-1) < TOLERANCE).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the demonstrations and the store")
    parser.add_argument("--demos", type=int, default=300)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    torch.manual_seed(arguments.seed)
    torch.set_num_threads(1)

    arguments.folder.mkdir()
    demonstrate(arguments.folder / "demos.npz", arguments.demos, rng)
    dr.import_data(arguments.folder / "demos.npz", arguments.folder / "demos.zarr", expert=True)
    data = dr.Dataset(
        dr.open(arguments.folder / "demos.zarr"),
        shape=dr.Offsets({"action": range(CHUNK)}),
        fields=["observation", "action"],
        transforms=[dr.Relative("action", to="observation", dims=[0, 1])],
    )
    loader = torch.utils.data.DataLoader(data, batch_size=128, shuffle=True)

    policy = Policy(data.stats("observation"), data.stats("action"))
    optimizer = torch.optim.AdamW(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=arguments.epochs * len(loader))
    print(f"Success before training: {success_rate(policy, rng):.0%}")
    for _ in range(arguments.epochs):
        for batch in loader:
            errors = (policy(batch["observation"]) - batch["action"]).abs()
            optimizer.zero_grad()
            errors[~batch["is_pad"]["action"]].mean().backward()
            optimizer.step()
            schedule.step()
    print(f"Success after training: {success_rate(policy, rng):.0%}")


if __name__ == "__main__":
    main()
