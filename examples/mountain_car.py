"""Collect a mixed-quality offline dataset on MountainCar, a sparse-goal task, and train on it."""

import time

import hybridrl


def push_with_velocity(observation):
    """A suboptimal heuristic: it reaches the goal, but slowly."""
    return 2 if observation[1] >= 0 else 0


def main():
    dataset = hybridrl.collect("MountainCar-v0", {push_with_velocity: 0.5, "random": 0.5}, steps=20_000)
    out = time.strftime("runs/demo-%Y%m%d-%H%M%S")
    summary = hybridrl.train("MountainCar-v0", dataset, target_return=-110, out=out, progress=True).summary

    mean, (low, high) = summary["return_mean"], summary["return_ci"]
    total_steps, online_steps, seconds = summary["total_steps"], summary["online_steps"], summary["seconds"]
    print(f"The log:    {dataset.episode_returns.mean():7.1f} per episode, half heuristic and half random")
    print(f"The policy: {mean:7.1f} on fresh episodes (95% interval {low:.1f} to {high:.1f})")
    print(f"That took {total_steps:,} simulator steps ({online_steps:,} for training) and {seconds:.1f} s.")
    print(f"The run is in {out}.")


if __name__ == "__main__":
    main()
