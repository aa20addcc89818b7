"""Calls for each processor second of a lane on the dry driver and of one on the CPU, on the same ops in eager mode."""

import argparse
from random import Random

from common import fresh_campaign, tree_cpu

from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.case.config import Device, Mode
from fuzzcrash.catalog.skips import skip_reason
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.gpu.gpus import GpuOptions
from fuzzcrash.triage.confirm.confirm import open_examiner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--ops", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    with open_examiner(probe(arguments.python)) as (examiner, catalog):
        ops, layers = catalog.match(["tf.raw_ops.*"]), examiner.sandbox.layers
        names = [op.name for op in ops if not (skip_reason(op, layers) or skip_reason(op, layers, [Device.GPU]))]
        chosen, speeds = Random(1).sample(names, arguments.ops), {}
        for device in "cpu", "dry":
            settings = {"jobs": 1, "modes": [Mode.EAGER], "minimize": False, "gpus": GpuOptions(device)}
            with fresh_campaign(examiner, catalog, chosen, seconds=arguments.seconds, **settings) as campaign:
                used = [tree_cpu()]
                run_campaign(campaign, lambda _, used=used: used.append(tree_cpu()))
            speeds[device] = campaign.calls / (max(used) - used[0])
            print(f"{device}: {speeds[device]:,.0f} calls for each CPU-second")
        print(f"dry against cpu: {speeds['dry'] / speeds['cpu']:.2f}")


if __name__ == "__main__":
    main()
