"""Checks routing and the whole network against float64, and times them beside the baselines.

python -m experiments.benchmark --workload=all --json=timings.json
python -m experiments.benchmark --layer=128x768:8x32 --types=1 --batch_size=32
python -m experiments.benchmark --routing=dynamic,my_file:my_routing --scan=batch_size=1,16,128
python -m experiments.benchmark --conv_features=16 --primary_types=4 --decoder=none

PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

from caps_jax.config.settings import NetworkSettings
from caps_jax.support import memory
from caps_jax.support.settings import Options, take
from experiments import command
from experiments.benchmarks.settings import Settings


def main(settings: Settings, options: Options | None = None) -> None:
    from experiments.benchmarks.run import run_benchmark

    run_benchmark(settings, options or {})


if __name__ == "__main__":
    memory.share_gpu()  # A user's routing may start JAX as soon as it is imported.
    command.run_on_flags(
        [Settings, NetworkSettings], lambda given: main(*take(Settings, given)), options=True
    )
