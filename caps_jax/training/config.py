"""Every setting of a run, declared once. Flags and config.json follow from it."""

import dataclasses
import math
from typing import Any

from caps_jax.data import ranges
from caps_jax.data.augment import Augmentation
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import DEFAULT_SIDE, MAX_SIDE
from caps_jax.data.source import Reading
from caps_jax.kernels.backends import IMPLEMENTATIONS
from caps_jax.models.kinds import CAPSULE_NETWORKS, CLASSIFIERS, defaults_of
from caps_jax.models.saved import Description
from caps_jax.routing.rules import RULES
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    FRACTION,
    ITERATIONS,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    Constraint,
    check,
    one_of,
    setting,
)
from caps_jax.training.identity import always_described

_PAPER_WEIGHT_PER_MEAN = 0.0005 * 784
_MAX_STEPS = 2**31 - 1  # The step counter is an int32.

_SEED = Constraint("from 0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
_DECAY = Constraint("at least 0 and below 1", lambda x: 0 <= x < 1)
_DEGREES = Constraint("from 0 to 180", lambda x: 0 <= x <= 180)
_SIDE = Constraint(f"from 1 to {MAX_SIDE}", lambda x: 1 <= x <= MAX_SIDE)
_WIDTHS = Constraint(
    "positive integers between commas",
    lambda x: all(n.strip().isdecimal() and int(n) > 0 for n in x.split(",")),
)


def _model(default: Any, doc: str, rule: Constraint | None = None) -> Any:
    """A setting that is an argument of the networks that take it."""
    return setting(default, doc, rule, part="model")


def _training(default: Any, doc: str, rule: Constraint | None = None) -> Any:
    """Any other setting that the result depends on."""
    return setting(default, doc, rule, part="training")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The data, the model and the training are a run's identity. The rest may change later."""

    dataset: str = setting("mnist", "mnist, tfds:NAME, a folder or an .npz.", PATH)
    image_size: int | None = setting(
        None, f"Images' longer side after resizing. By default at most {DEFAULT_SIDE}.", _SIDE
    )
    validation_size: int | None = setting(
        None, "Training examples that are held out. By default 10%, up to 5,000.", NOT_NEGATIVE
    )
    exclude: tuple[str, ...] = setting(
        (), "Leaves out the files and folders that match, as in '*_mask.png'.", repeated=True
    )
    layout: str = setting(
        "auto",
        "With literal, the top folders are the classes, unless all are named train, val or test.",
        one_of("auto", "literal"),
    )
    label: str | None = setting(None, "The feature of a TFDS set that is the class.")
    pixel_range: str | None = setting(
        None, "Black and white in images of over 8 bits. By default measured.", ranges.RANGE
    )

    model: str = setting("capsnet", "The kind of network.", one_of(*CLASSIFIERS))
    match: str = setting(
        "capsnet", "The model whose size and budget matched_cnn takes.", one_of(*CAPSULE_NETWORKS)
    )
    routing: str = _model("dynamic", "em goes with --model=matrix.", one_of(*RULES, "em"))
    stem: str = _model(
        "paper", "What comes before the primary capsules.", one_of("paper", "downsampling")
    )
    standardize: bool = _model(False, "Bring each image to mean 0 and spread 1.")
    routing_iters: int = _model(3, "Routing iterations; 1 is uniform couplings.", ITERATIONS)
    stop_gradient: bool = _model(False, "Take the last couplings as constants in the gradient.")
    conv_features: int = _model(256, "Channels that the stem ends with.", POSITIVE)
    conv_gain: float = _model(3.0, "Scales how fast the paper's stem learns.", POSITIVE)
    primary_types: int = _model(32, "Primary capsules at each position.", POSITIVE)
    primary_dim: int = _model(8, "Size of a primary capsule.", POSITIVE)
    primary_gain: float = _model(0.1, "Scales how fast the primary layer learns.", POSITIVE)
    hidden_types: int = _model(16, "Capsules at each position of matrix's middle layers.", POSITIVE)
    class_dim: int = _model(16, "Size of a class capsule.", POSITIVE)
    vote_scale: float = _model(0.1, "Scales the initial vote matrices.", POSITIVE)
    share_weights: bool = _model(False, "Share the vote matrices over positions.")
    routing_bias: bool = _model(False, "Learn a bias for each class capsule.")
    leaky: bool = _model(False, "Let a capsule route to no class.")
    decoder: str = _model("dense", "The reconstruction network.", one_of("dense", "deconv", "none"))
    decoder_hidden: str = _model("512,1024", "Widths of the dense decoder's layers.", _WIDTHS)
    dropout: float = _model(0.5, "Share of a CNN's last layer that training drops.", _DECAY)
    parameters: int = _model(10**6, "Size of matched_cnn. By default that of --match.", POSITIVE)
    dtype: str = _model("float32", "Type of the activations.", one_of("float32", "bfloat16"))
    precision: str = _model("default", "Precision of products.", one_of("default", "highest"))

    epochs: float = _training(1.0, "Passes over the training split.", POSITIVE)
    steps: int | None = _training(None, "Training steps, instead of --epochs.", POSITIVE)
    batch_size: int = _training(64, "Examples in a step, over all devices.", POSITIVE)
    learning_rate: float = _training(3e-3, "Adam's peak rate.", POSITIVE)
    schedule: str = _training(
        "linear",
        "Decay of the rate: to 0 at the end, or by 0.96 every 2,000 steps as in the paper's code.",
        one_of("linear", "cosine", "exponential"),
    )
    warmup: float = _training(0.1, "Share of the run over which the rate rises.", FRACTION)
    adam_b1: float = _training(0.9, "Decay of Adam's first moment.", _DECAY)
    adam_b2: float = _training(0.99, "Decay of Adam's second moment.", _DECAY)
    average: float = _training(
        0.0,
        "The model is a running mean of the weights, over about this share of the steps so far.",
        FRACTION,
    )
    loss: str = _training(
        "margin", "The classification loss.", one_of("margin", "spread", "cross_entropy")
    )
    m_plus: float = _training(0.9, "Length from which a present class costs nothing.", FRACTION)
    m_minus: float = _training(0.1, "Length up to which an absent class costs nothing.", FRACTION)
    down_weight: float = _training(0.5, "Weight of absent classes in the loss.", NOT_NEGATIVE)
    spread_start: float = _training(0.2, "The spread loss's margin at the first step.", FRACTION)
    spread_end: float = _training(0.9, "Its margin at the last step, and in evaluation.", FRACTION)
    reconstruction_weight: float | None = _training(
        None,
        "Multiplies the sum of squared pixel errors. By default 0.392 / the values in an image, "
        "which is the paper's 0.0005 on MNIST.",
        NOT_NEGATIVE,
    )
    max_shift: int = _training(2, "Training images move by up to this many pixels.", NOT_NEGATIVE)
    fill: str = _training("zeros", "What a shift or a warp uncovers.", one_of("zeros", "edge"))
    max_turn: float = _training(0.0, "Training images turn by up to this many degrees.", _DEGREES)
    max_stretch: float = _training(
        0.0, "Their height and width each change up to this share.", _DECAY
    )
    elastic: float = _training(0.0, "They bend smoothly, by about this many pixels.", NOT_NEGATIVE)
    crop: int | None = _training(
        None, "The side of a square that is cut out: anywhere in training, else central.", POSITIVE
    )
    flip: bool = _training(False, "Mirror half of the training images.")
    brightness: float = _training(0.0, "Training images brighten or darken up to this.", FRACTION)
    contrast: float = _training(0.0, "Their contrast changes by up to this share.", FRACTION)
    seed: int = _training(0, "Seeds the weights, the shuffling and the augmentation.", _SEED)
    init_from: str | None = _training(None, "A run whose weights this one starts from.", PATH)
    eval_routing_iters: int | None = _training(
        None, "Routing iterations in validation and test. By default as in training.", ITERATIONS
    )
    eval_limit: int | None = _training(
        None, "Caps the validation and test examples, with each class in proportion.", POSITIVE
    )

    workdir: str | None = setting(
        None, "The run folder. By default one in runs/ that is named after the settings.", PATH
    )
    implementation: str | None = setting(
        None,
        "The back end, or BACKEND:FORM. By default the fastest that runs here.",
        one_of(*IMPLEMENTATIONS),
    )
    autotune: bool | None = setting(
        None, "Race the ways to route first. By default only before a long run."
    )
    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", POSITIVE)
    probe_every: int | None = setting(
        None, "Steps between looks at the capsules. By default 1% of the run, or 50.", POSITIVE
    )
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints. By default 1% of the run, or 250.", POSITIVE
    )
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints are kept.", POSITIVE)
    keep_every: int | None = setting(
        None, "Also keeps the checkpoints whose steps are multiples of this.", POSITIVE
    )
    profile_steps: int = setting(0, "Records a profiler trace of this many steps.", NOT_NEGATIVE)

    def __post_init__(self) -> None:
        check(self)
        if self.m_minus >= self.m_plus:
            raise RunError(f"--m_minus must be below --m_plus, got {self.m_minus}, {self.m_plus}")
        if self.steps is not None and self.epochs != Config.epochs:
            raise RunError("--steps and --epochs both set the length of the run: give only one")

    def total_steps(self, dataset: Dataset) -> int:
        steps = self.steps or self.epochs * dataset.train.size / self.batch_size
        if steps > _MAX_STEPS:
            raise RunError(f"a run has at most {_MAX_STEPS:,} steps: lower --steps or --epochs")
        return math.ceil(steps)

    def reading(self, edition: int) -> Reading:
        return Reading(
            edition=edition,
            exclude=tuple(self.exclude),
            layout=self.layout,
            label=self.label,
            pixel_range=ranges.parse(self.pixel_range or ""),
        )

    @property
    def augmentation(self) -> Augmentation:
        names = (field.name for field in dataclasses.fields(Augmentation))
        return Augmentation(**{name: getattr(self, name) for name in names})

    def cropped(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The network's input, for images of this shape."""
        return (self.crop, self.crop, image_shape[2]) if self.crop else image_shape

    def weight_of_reconstruction(self, image_shape: tuple[int, ...]) -> float:
        if self.reconstruction_weight is None:
            return _PAPER_WEIGHT_PER_MEAN / math.prod(self.cropped(image_shape))
        return self.reconstruction_weight

    def arguments(self) -> dict[str, Any]:
        """Those of the settings that the network has a use for, as it takes them."""
        offered = self._part("model") | {
            "decoder": None if self.decoder == "none" else self.decoder,
            "decoder_hidden": [int(width) for width in self.decoder_hidden.split(",")],
        }
        taken = {name: x for name, x in offered.items() if name in defaults_of(self.model)}
        if "routing" in taken and self.routing in RULES and RULES[self.routing].passes:
            del taken["routing_iters"]
        return taken

    def describe(self, dataset: Dataset) -> Description:
        """The run's identity, which is what config.json holds.

        A setting that is newer than the format is left out while it has its default, which must
        keep the old behaviour. So saved runs keep their names, and resume.
        """
        defaults = {x.name: x.default for x in dataclasses.fields(self)} | defaults_of(self.model)
        always = always_described(self.model)
        arguments, training = (
            {name: x for name, x in part.items() if name in always or x != defaults[name]}
            for part in (self.arguments(), self._part("training"))
        )
        data = {"dataset": dataset.name, "data_digest": dataset.digest}
        start = {"init_digest": dataset.init_digest} if dataset.init_digest else {}
        return Description(
            model=self.model,
            arguments=arguments,
            image_shape=list(self.cropped(dataset.image_shape)),
            input_shape=list(dataset.image_shape),
            class_names=list(dataset.class_names),
            multi_label=dataset.multi_label,
            training=data | training | start,
            pixel_range=list(dataset.pixel_range) if dataset.pixel_range else None,
        )

    def _part(self, part: str) -> dict[str, Any]:
        fields = (field for field in dataclasses.fields(self) if field.metadata.get("part") == part)
        return {field.name: getattr(self, field.name) for field in fields}


ARGUMENTS = tuple(x.name for x in dataclasses.fields(Config) if x.metadata.get("part") == "model")

# The settings that a result depends on.
SWEEPABLE = (
    *("dataset", "image_size", "validation_size", "label", "pixel_range", "model", "match"),
    *(field.name for field in dataclasses.fields(Config) if "part" in field.metadata),
)


def as_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Undoes `Config.arguments`. An argument that is left to the network is left out."""
    settings = {name: x for name, x in arguments.items() if name in ARGUMENTS and x is not None}
    if "decoder" in arguments:
        settings["decoder"] = arguments["decoder"] or "none"
        settings["decoder_hidden"] = ",".join(map(str, arguments["decoder_hidden"]))
    return settings


def model_settings(description: Description) -> dict[str, Any]:
    """The settings that `describe` made a network's description from."""
    own = {"model": description.model, "crop": description.training["crop"]}
    return as_settings(description.arguments) | own
