"""Writes a trained run as one file that runs without this package.

python -m experiments.export --workdir=RUN --output=model.onnx

A name that ends in .onnx gives ONNX, which needs the "onnx" extra. Any other gives jax.export's
format. The class names and the input's shape go into FILE.json.
"""

from caps_jax.serving.export import Settings
from caps_jax.serving.export import export as main
from experiments import command

if __name__ == "__main__":
    command.run(Settings, main)
