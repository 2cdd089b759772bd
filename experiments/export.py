"""Writes a trained run as one file that runs without this package.

python -m experiments.export --workdir=RUN --output=model.onnx

A name that ends in .onnx gives ONNX, which needs the "onnx" extra. Any other gives jax.export's
format. The class names and the input's shape go into FILE.json.
"""

from caps_jax.serving.settings import ExportSettings as Settings
from experiments import command


def main(settings: Settings) -> None:
    from caps_jax.serving.export import export

    export(settings)


if __name__ == "__main__":
    command.run(Settings, main)
