"""Every setting of a run, by topic. The flags, --help and config.json are made from these.

The settings of reading, splitting and augmenting are declared in `data/settings.py`. A default that
`varies` is replaced for some data or models by `defaults.py`.
"""

import dataclasses
import math
import re
from typing import Any, Self

from caps_jax.config.recipes import MODELS, WEIGHT_DECAYS
from caps_jax.config.user_code import one_of_or_user_code
from caps_jax.data.settings import (
    DEFAULT_SIDE,
    MAX_SIDE,
    AugmentationSettings,
    FileSettings,
    SplitSettings,
)
from caps_jax.kernels.table import IMPLEMENTATIONS
from caps_jax.models.classifier import STEMS
from caps_jax.routing.table import ROUTINGS
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    BELOW_ONE,
    FRACTION,
    ITERATIONS,
    NOT_NEGATIVE,
    PATH,
    PATH_OR_BUCKET,
    POSITIVE,
    Checked,
    Constraint,
    Settings,
    between,
    frozen,
    names_of,
    one_of,
    setting,
)
from caps_jax.tasks.registry import TASKS

_MAX_STEPS = 2**31 - 1  # The step counter is an int32.

_FOR_AGREEMENT = "It is for --routing=dynamic, self_attention, inverted_attention or a RoutingRule."
_FOR_RULES = (
    "It is for --routing=dynamic, uniform, self_attention, inverted_attention or a RoutingRule."
)

STEM_NAMES = one_of_or_user_code(*STEMS)
_WIDTHS = Constraint(
    "positive integers separated by commas",
    lambda x: all(n.strip().isdecimal() and int(n) > 0 for n in x.split(",")),
)
_LAYERS = Constraint(
    "none, or COUNTxSIZE for each layer, as in 32x8,16x12",
    lambda x: (
        x in ("", "none") or all(re.fullmatch(r" *[1-9]\d*x[1-9]\d* *", n) for n in x.split(","))
    ),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(FileSettings, SplitSettings):
    topic = "Data"

    dataset: str = setting(
        "mnist",
        "The labelled examples: mnist, tfds:NAME, a folder, a .csv or an .npz. "
        "experiments.train needs it. The default is for experiments.mnist and experiments.sweep.",
        PATH,
        common=True,
    )
    image_size: int | None = setting(
        None,
        f"The longer side of the images after resizing. By default it is at most {DEFAULT_SIDE}, "
        "or the size that a pretrained stem was trained on. "
        "Segmentation resizes only if this is given.",
        between(1, MAX_SIDE),
        common=True,
    )
    validation_size: int | None = setting(
        None,
        "The number of training examples to hold out for validation. By default 10%, up to 5,000.",
        NOT_NEGATIVE,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """These choose the network. They are not arguments of it."""

    topic = "Network"

    task: str | None = setting(
        None,
        "What the network learns: a class for each image, a class for each pixel, or to redraw "
        "moved images. By default it is the model's task.",
        one_of(*TASKS),
        common=True,
    )
    model: str = setting(
        "capsnet",
        "The network to train. Each task has a capsule network of its own.",
        one_of_or_user_code(*MODELS),
        common=True,
        varies=True,
    )
    match: str = setting(
        "capsnet",
        "The model whose parameter count, epochs and batch size matched_cnn takes.",
        one_of("capsnet", "efficient", "deep", "matrix"),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """Each of these is passed to the networks that have an argument of its name."""

    topic = "Network"

    routing: str = setting(
        "dynamic",
        "How each capsule shares its votes among its parents. The matrix model takes only em, vb, "
        "self_routing, or your own function or module.",
        one_of_or_user_code(*ROUTINGS),
        common=True,
        varies=True,
    )
    routing_iters: int = setting(
        3,
        "How many times the routing computes the parents. With 1, the couplings stay uniform. "
        "The routings uniform, self_attention and self_routing ignore it.",
        ITERATIONS,
        common=True,
        varies=True,
    )
    agreement_scale: float = setting(
        1.0,
        "Multiplies the agreement between a vote and its parent, so a larger one makes the "
        f"couplings less uniform. The paper has 1. {_FOR_AGREEMENT}",
        NOT_NEGATIVE,
    )
    learn_agreement_scale: bool = setting(
        False, f"Each layer learns its own scale, starting at --agreement_scale. {_FOR_AGREEMENT}"
    )
    stop_gradient: bool = setting(
        False,
        "Treats the last couplings as constants, so that no gradient flows through the earlier "
        f"iterations. {_FOR_RULES} It has no effect on uniform.",
    )
    routing_bias: bool = setting(
        False,
        f"Learns a vector for each parent, which is added to the sum of its votes. {_FOR_RULES}",
        varies=True,
    )
    leaky: bool = setting(
        False,
        "Adds a logit of 0 to each capsule's softmax over its parents, so that it can choose none "
        f"of them. {_FOR_RULES}",
    )
    stem: str = setting(
        "paper",
        "The first layers of capsnet, twin_cnn and linear. A pretrained stem is a folder with its "
        "files, hf:timm/resnet18.a1_in1k, hf:timm/resnet50.a1_in1k or hf:facebook/dinov2-small. "
        f"Any other must be {STEM_NAMES.wording}.",
        varies=True,
    )
    standardize: bool = setting(
        False, "Scales each image to zero mean and unit variance.", varies=True
    )
    conv_features: int = setting(
        256, "The number of channels in the stem's output.", POSITIVE, varies=True
    )
    conv_gain: float = setting(
        3.0,
        "A factor on the output of the paper's stem. Under Adam a larger one learns faster.",
        POSITIVE,
    )
    primary_types: int = setting(
        32, "The number of primary capsules at each position.", POSITIVE, varies=True
    )
    primary_dim: int = setting(8, "The size of a primary capsule.", POSITIVE)
    primary_gain: float = setting(
        0.1,
        "A factor on the output of the primary convolution, as --conv_gain is.",
        POSITIVE,
        varies=True,
    )
    hidden_types: int = setting(
        16, "The number of capsules at each position of the matrix model's middle layers.", POSITIVE
    )
    hidden_caps: str | None = setting(
        None,
        "Further routed layers in capsnet, before the classes. 32x8,16x12 is 32 capsules of 8 "
        "numbers, and then 16 of 12.",
        _LAYERS,
    )
    class_dim: int = setting(16, "The size of a class capsule.", POSITIVE, varies=True)
    vote_scale: float = setting(
        0.1, "A factor on the initial vote matrices.", POSITIVE, varies=True
    )
    share_weights: bool = setting(False, "Shares the vote matrices between positions.", varies=True)
    decoder: str = setting(
        "dense",
        "The network that reconstructs the image from the class capsules.",
        one_of("dense", "deconv", "none"),
        varies=True,
    )
    decoder_hidden: str = setting(
        "512,1024", "The widths of the dense decoder's hidden layers.", _WIDTHS, varies=True
    )
    dropout: float = setting(0.5, "The dropout rate before a CNN's last layer.", BELOW_ONE)
    parameters: int | None = setting(
        None, "The parameter count of matched_cnn. By default it is that of --match.", POSITIVE
    )
    dtype: str = setting("float32", "The type of the activations.", one_of("float32", "bfloat16"))
    precision: str = setting(
        "default", "The precision of matrix products.", one_of("default", "highest")
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    topic = "Training"

    epochs: float = setting(
        1.0, "The number of passes over the training split.", POSITIVE, common=True, varies=True
    )
    scale_input: bool = setting(
        False,
        "Centres and scales the input by the training split. All data but MNIST and smallNORB "
        "turns this on.",
        varies=True,
    )
    steps: int | None = setting(None, "The number of steps, in place of --epochs.", POSITIVE)
    batch_size: int = setting(
        64, "The examples in one step, over all devices.", POSITIVE, common=True, varies=True
    )
    learning_rate: float = setting(
        3e-3, "The peak learning rate.", POSITIVE, common=True, varies=True
    )
    schedule: str = setting(
        "linear",
        "How the learning rate decays after the warm-up. Linear and cosine end at 0. Exponential "
        "multiplies it by 0.96 every 2,000 steps, as the paper's code does.",
        one_of("linear", "cosine", "exponential", "constant"),
    )
    warmup: float = setting(
        0.1, "The fraction of the run over which the learning rate rises.", FRACTION
    )
    optimizer: str = setting(
        "adam",
        "The optimiser. Any of optax's serves too, as in optax:radam.",
        one_of_or_user_code(*WEIGHT_DECAYS),
    )
    adam_b1: float = setting(0.9, "The b1 of Adam and Lion, and the momentum of SGD.", BELOW_ONE)
    adam_b2: float = setting(0.99, "The b2 of Adam and Lion.", BELOW_ONE)
    weight_decay: float = setting(
        0.0,
        "An L2 penalty, by default 0. Under adamw and lion it is decoupled weight decay, by "
        "default 0.0001 and 0.001. An optimiser with an option of this name is given it.",
        NOT_NEGATIVE,
        varies=True,
    )
    clip_norm: float = setting(
        0.0, "Clips the gradient to this global norm. 0 turns clipping off.", NOT_NEGATIVE
    )
    finetune: bool = setting(False, "Trains a pretrained stem too, which is otherwise frozen.")
    finetune_rate: float = setting(
        0.01, "A factor on the learning rate of a fine-tuned stem.", POSITIVE
    )
    average: float = setting(
        0.0,
        "Evaluates and saves a running mean of the weights, over about this fraction of the steps "
        "so far: 0.1 averages the last tenth. 0 turns averaging off.",
        FRACTION,
    )
    augment: str | None = setting(
        None,
        "Your own augmentation, which follows the built-in ones.",
        one_of_or_user_code("none"),
    )
    seed: int = setting(
        0,
        "The seed of the initial weights, the shuffling and the augmentation.",
        between(0, 2**32 - 1),
        common=True,
    )
    init_from: str | None = setting(
        None, "A run whose weights this run starts from, or builtin:mnist.", PATH_OR_BUCKET
    )
    continue_from: str | None = setting(
        None, "A run to train further, until --steps or --epochs in all.", PATH_OR_BUCKET
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossSettings:
    topic = "Loss"

    loss: str = setting(
        "margin",
        "The loss on the classes. Segmentation takes cross_entropy, or dice, which adds a soft "
        "Dice loss to that.",
        one_of_or_user_code("margin", "spread", "cross_entropy", "dice"),
        varies=True,
    )
    class_weights: str = setting(
        "none",
        "With balanced, every class has the same total weight in the training loss.",
        one_of("none", "balanced"),
    )
    m_plus: float = setting(0.9, "The length above which a present class has no loss.", FRACTION)
    m_minus: float = setting(0.1, "The length below which an absent class has no loss.", FRACTION)
    down_weight: float = setting(
        0.5, "The weight of the absent classes in the margin loss.", NOT_NEGATIVE
    )
    spread_start: float = setting(0.2, "The spread loss's margin at the first step.", FRACTION)
    spread_end: float = setting(
        0.9, "The spread loss's margin at the last step, and in evaluation.", FRACTION, varies=True
    )
    reconstruction_weight: float = setting(
        0.0005,
        "The weight of the summed squared pixel error. By default it is 0.392 / (H x W x C), which "
        "is the paper's 0.0005 on MNIST.",
        NOT_NEGATIVE,
        varies=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    topic = "Validation and test"

    eval_every: int | None = setting(
        None,
        "The steps between validations. By default 200, rounded up to whole epochs.",
        POSITIVE,
    )
    monitor: str = setting(
        "accuracy",
        "The validation score that picks a checkpoint or a trial. For classification it is "
        "accuracy (the default), loss, balanced_accuracy, macro_f1, auroc, or one class's score "
        "such as recall:CLASS. For segmentation it is dice (the default), iou, pooled_dice, miou "
        "or loss.",
        varies=True,
    )
    keep_best: bool = setting(False, "Tests and loads the weights that were best in validation.")
    patience: int | None = setting(
        None, "Stops after this many validations without a gain, and keeps the best.", POSITIVE
    )
    eval_routing_iters: int | None = setting(
        None,
        "The number of routing iterations in validation and test. By default as in training.",
        ITERATIONS,
    )
    eval_limit: int | None = setting(
        None,
        "The most examples to score in validation and in test, with the classes in proportion.",
        POSITIVE,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoggingSettings:
    """These do not change a result. A run stores its first values; a resume may give others."""

    topic = "Logs and checkpoints"

    log_every: int = setting(10, "The steps between lines of metrics.jsonl.", POSITIVE)
    probe_every: int | None = setting(
        None,
        "The steps between checks for dead capsules. By default 1% of the run, and at least 50.",
        POSITIVE,
    )
    checkpoint_seconds: float = setting(60.0, "The seconds between checkpoints.", POSITIVE)
    checkpoint_every: int | None = setting(
        None, "Also saves a checkpoint at every multiple of this step.", POSITIVE
    )
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints are kept.", POSITIVE)
    keep_every: int | None = setting(
        None, "Also saves a checkpoint at every multiple of this step, and keeps those.", POSITIVE
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommandSettings(Checked):
    """These belong to one command on one machine, and are never stored."""

    topic = "Running"

    workdir: str | None = setting(
        None,
        "The run's folder. By default it is in runs/. If it holds a run, that run's settings "
        "are used for the flags that you omit.",
        PATH_OR_BUCKET,
        common=True,
    )
    implementation: str | None = setting(
        None,
        "The routing's back end, perhaps with the form in which it holds the votes. By default it "
        "is the kernel on a CPU, the kernel on a GPU where that is faster, and otherwise xla.",
        one_of(*IMPLEMENTATIONS),
    )
    autotune: bool | None = setting(
        None,
        "Times the routing's implementations first, and takes the fastest. By default only a long "
        "run on a TPU does so.",
    )
    steps_per_call: int | None = setting(
        None,
        "The most steps that a device takes for one call from the host. Above 1, the data stays on "
        "the device if it fits. By default 64 on a GPU or TPU, and 1 on a CPU.",
        between(1, 256),
    )
    profile_steps: int = setting(0, "Records a profiler trace of this many steps.", NOT_NEGATIVE)
    trust_code: bool = setting(False, "Lets a saved run import the user's code that it names.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    CommandSettings,
    LoggingSettings,
    AugmentationSettings,
    EvaluationSettings,
    LossSettings,
    TrainingSettings,
    NetworkSettings,
    ModelSettings,
    DataSettings,
):
    """All settings of a run. `options` holds the flags of its parts, such as its routing."""

    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Returns the config with these values, and the declared default for every other."""
        fields = {name: x for name, x in settings.items() if name in FIELDS}
        options = [(name, frozen(x)) for name, x in sorted(settings.items()) if name not in FIELDS]
        return cls(**fields, options=tuple(options))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise RunError(f"--fold must be below --folds, got {self.fold} and {self.folds}")
        if self.folds and self.validation_size is not None:
            raise RunError("--folds and --validation_size both set the validation: give only one")
        if self.m_minus >= self.m_plus:
            raise RunError(f"--m_minus must be below --m_plus, got {self.m_minus}, {self.m_plus}")
        if self.steps is not None and self.epochs != Config.epochs:
            raise RunError("--steps and --epochs both set the length of the run: give only one")
        if self.init_from and self.continue_from:
            raise RunError("--init_from and --continue_from both set the start: give only one")

    @property
    def keeps_best(self) -> bool:
        """Whether the run's model is the one that was best in validation."""
        return self.keep_best or self.patience is not None

    def total_steps(self, train_size: int) -> int:
        steps = self.steps or self.epochs * train_size / self.batch_size
        if steps > _MAX_STEPS:
            raise RunError(f"a run has at most {_MAX_STEPS:,} steps: lower --steps or --epochs")
        return math.ceil(steps)


FIELDS = {field.name: field for field in dataclasses.fields(Config) if field.name != "options"}

DATA = names_of(DataSettings)
NETWORK = names_of(NetworkSettings)
TRAINING = names_of(TrainingSettings, LossSettings, EvaluationSettings, AugmentationSettings)
LOGGING = names_of(LoggingSettings)
# These change the result only if the best checkpoint is kept.
SELECTION = ("eval_every", "monitor")
