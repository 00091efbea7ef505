"""Learn MountainCar from two slow demonstrations, where neither source is enough alone."""

from mountain_car import push_with_velocity

import hybridrl

ONLINE_STEPS = 10_000


def main():
    dataset = hybridrl.collect("MountainCar-v0", push_with_velocity, steps=250)
    arms = {"The log alone": (dataset, 0), "The simulator alone": (None, ONLINE_STEPS)}
    print(
        f"\nFrom two demonstrations, which score {dataset.episode_returns[:2].mean():.0f}. The goal is -110."
    )
    for title, (data, steps) in (arms | {"Both": (dataset, ONLINE_STEPS)}).items():
        summary = hybridrl.train("MountainCar-v0", data, steps=steps, target_return=-110).summary
        print(f"{title:20} {summary['return_mean']:7.1f} after {summary['online_steps']:,} training steps")


if __name__ == "__main__":
    main()
