"""Every setting of a run, declared once, by topic. Flags, --help and config.json follow from it.

A default that `varies` is that of CapsNet on MNIST, and `recipes.py` replaces it for others.
"""

import dataclasses
from pathlib import Path
from typing import Any

from caps_jax.data import ranges
from caps_jax.data.load import DEFAULT_SIDE, MASK_SIDE, MAX_SIDE
from caps_jax.extensions.names import is_pretrained, one_of_or_own
from caps_jax.kernels.backends import IMPLEMENTATIONS
from caps_jax.models.kinds import NETWORKS, OF_TASKS
from caps_jax.models.network import Network
from caps_jax.models.stemmed import STEMS
from caps_jax.routing.table import ROUTINGS
from caps_jax.support.settings import (
    FRACTION,
    ITERATIONS,
    NOT_NEGATIVE,
    PATH,
    PLACE,
    POSITIVE,
    Constraint,
    one_of,
    setting,
)

# The routings that belong to one network each, with that network.
ONLY_ROUTINGS = {x.only_routing: name for name, x in NETWORKS.items() if x.only_routing}

_MATCHABLE = [k for k, x in NETWORKS.items() if (x.task, x.title) == (Network.task, Network.title)]
_SEED = Constraint("from 0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
_DECAY = Constraint("at least 0 and below 1", lambda x: 0 <= x < 1)
_DEGREES = Constraint("from 0 to 180", lambda x: 0 <= x <= 180)
_SIDE = Constraint(f"from 1 to {MAX_SIDE}", lambda x: 1 <= x <= MAX_SIDE)
_NAMED_STEM = one_of_or_own(*STEMS)
_STEM = Constraint(
    f"hf:REPOSITORY, a folder with its files, or {_NAMED_STEM.wording}",
    lambda x: _NAMED_STEM.holds(x) or is_pretrained(x) or Path(x).expanduser().is_dir(),
)
_CALL = Constraint("from 1 to 256", lambda x: 1 <= x <= 256)
_FOLDS = Constraint("from 2 to 100", lambda x: 2 <= x <= 100)
_WIDTHS = Constraint(
    "positive integers between commas",
    lambda x: all(n.strip().isdecimal() and int(n) > 0 for n in x.split(",")),
)


def _model(default: Any, doc: str, rule: Constraint | None = None, **more: Any) -> Any:
    """A setting that is an argument of the networks that take it."""
    return setting(default, doc, rule, part="model", **more)


def _training(default: Any, doc: str, rule: Constraint | None = None, **more: Any) -> Any:
    """Any other setting that the result depends on."""
    return setting(default, doc, rule, part="training", **more)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    """Data"""

    dataset: str = setting(
        "mnist",
        "The images: mnist, tfds:NAME, a folder, a .csv or an .npz.",
        PATH,
        common=True,
        varies=True,
    )
    task: str | None = _training(
        None,
        "What is learnt: a class for each image, or for each pixel. By default the model's.",
        one_of(*OF_TASKS),
        common=True,
    )
    image_size: int | None = setting(
        None,
        f"Images' longer side after resizing. By default at most {DEFAULT_SIDE}, or {MASK_SIDE} "
        "with masks, or as a pretrained stem was trained.",
        _SIDE,
        common=True,
    )
    validation_size: int | None = setting(
        None, "Training examples that are held out. By default 10%, up to 5,000.", NOT_NEGATIVE
    )
    exclude: tuple[str, ...] = setting(
        (), "Leaves out the files and folders that match, as in '*_mask.png'.", repeated=True
    )
    layout: str = setting(
        "auto",
        "How folders are read. With literal, the top ones are the classes, unless all are named "
        "train, val or test.",
        one_of("auto", "literal"),
    )
    label: str | None = setting(None, "The feature of a TFDS set that is the class.")
    path_column: str | None = setting(None, "The column of a CSV with the files. By default path.")
    label_column: str | None = setting(
        None, "That with the classes, or several of 0 and 1 between commas. By default label."
    )
    label_separator: str | None = setting(None, "Parts several labels in a cell. By default |.")
    mask_column: str | None = setting(None, "That with the masks' files. By default mask.")
    group_column: str | None = setting(
        None, "That with the patients or specimens. By default any named group."
    )
    split_column: str | None = setting(
        None, "That with the splits. By default any named split. An empty name ignores it."
    )
    groups: bool = setting(True, "Keeps each group, such as a patient, within one split.")
    folds: int | None = setting(
        None, "Cross-validates: all but the test images are cut into so many folds.", _FOLDS
    )
    fold: int | None = setting(
        None, "The fold that validates, from 0. A sweep takes each.", NOT_NEGATIVE
    )
    pixel_range: str | None = setting(
        None, "Black and white in images of over 8 bits. By default measured.", ranges.RANGE
    )
    mask_threshold: float | None = setting(
        None, "Makes two classes of soft or numbered masks: above this is foreground.", NOT_NEGATIVE
    )
    ignore_value: int | None = setting(None, "Marks the pixels of a mask that have no label.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """Network"""

    model: str = setting(
        "capsnet", "The network, or the maker of your own.", one_of_or_own(*NETWORKS), common=True
    )
    match: str = setting(
        "capsnet", "The model whose size and budget matched_cnn takes.", one_of(*_MATCHABLE)
    )
    routing: str = _model(
        "dynamic",
        "The routing, or your own function or rule.",
        one_of_or_own(*ROUTINGS, *ONLY_ROUTINGS),
        common=True,
        varies=True,
    )
    stem: str = _model(
        "paper",
        "The first layers of capsnet, twin_cnn and linear. hf:timm/resnet18.a1_in1k, "
        "hf:timm/resnet50.a1_in1k and hf:facebook/dinov2-small are pretrained.",
        _STEM,
        varies=True,
    )
    standardize: bool = _model(False, "Bring each image to mean 0 and spread 1.", varies=True)
    routing_iters: int = _model(
        3, "Routing iterations; 1 is uniform couplings.", ITERATIONS, common=True, varies=True
    )
    agreement_scale: float = _model(
        1.0, "Multiplies the routing's logits. The paper has 1.", NOT_NEGATIVE
    )
    learn_agreement_scale: bool = _model(False, "Learns that scale, starting from the one given.")
    stop_gradient: bool = _model(False, "Take the last couplings as constants in the gradient.")
    conv_features: int = _model(256, "Channels that the stem ends with.", POSITIVE, varies=True)
    conv_gain: float = _model(3.0, "Scales how fast the paper's stem learns.", POSITIVE)
    primary_types: int = _model(32, "Primary capsules at each position.", POSITIVE, varies=True)
    primary_dim: int = _model(8, "Size of a primary capsule.", POSITIVE)
    primary_gain: float = _model(0.1, "Scales how fast the primary layer learns.", POSITIVE)
    hidden_types: int = _model(16, "Capsules at each position of matrix's middle layers.", POSITIVE)
    class_dim: int = _model(16, "Size of a class capsule.", POSITIVE, varies=True)
    vote_scale: float = _model(0.1, "Scales the initial vote matrices.", POSITIVE, varies=True)
    share_weights: bool = _model(False, "Share the vote matrices over positions.", varies=True)
    routing_bias: bool = _model(False, "Learn a bias for each class capsule.", varies=True)
    leaky: bool = _model(False, "Let a capsule route to no class.")
    decoder: str = _model(
        "dense", "The reconstruction network.", one_of("dense", "deconv", "none"), varies=True
    )
    decoder_hidden: str = _model(
        "512,1024", "Widths of the dense decoder's layers.", _WIDTHS, varies=True
    )
    dropout: float = _model(0.5, "Share of a CNN's last layer that training drops.", _DECAY)
    parameters: int = _model(
        10**6, "Size of matched_cnn. By default that of --match.", POSITIVE, varies=True
    )
    dtype: str = _model("float32", "Type of the activations.", one_of("float32", "bfloat16"))
    precision: str = _model("default", "Precision of products.", one_of("default", "highest"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """Training"""

    epochs: float = _training(
        1.0, "Passes over the training split.", POSITIVE, common=True, varies=True
    )
    steps: int | None = _training(None, "Training steps, instead of --epochs.", POSITIVE)
    batch_size: int = _training(
        64, "Examples in a step, over all devices.", POSITIVE, common=True, varies=True
    )
    learning_rate: float = _training(3e-3, "The peak rate.", POSITIVE, common=True, varies=True)
    schedule: str = _training(
        "linear",
        "Decay of the rate: to 0 at the end, by 0.96 every 2,000 steps as in the paper's code, or "
        "none.",
        one_of("linear", "cosine", "exponential", "constant"),
    )
    warmup: float = _training(0.1, "Share of the run over which the rate rises.", FRACTION)
    optimizer: str = _training("adam", "The optimiser.", one_of("adam", "adamw", "sgd", "lion"))
    adam_b1: float = _training(0.9, "Adam's and Lion's b1, and the momentum of sgd.", _DECAY)
    adam_b2: float = _training(0.99, "Adam's and Lion's b2.", _DECAY)
    weight_decay: float | None = _training(
        None,
        "An L2 penalty under adam and sgd, by default 0. Decoupled decay under adamw and lion, by "
        "default 0.0001 and 0.001.",
        NOT_NEGATIVE,
    )
    clip_norm: float = _training(0.0, "Caps the gradient's norm, unless it is 0.", NOT_NEGATIVE)
    finetune: bool = _training(False, "Also trains a pretrained stem, which is otherwise frozen.")
    finetune_rate: float = _training(0.01, "Its share of the learning rate.", POSITIVE)
    average: float = _training(
        0.0,
        "The model is a running mean of the weights, over about this share of the steps so far.",
        FRACTION,
    )
    seed: int = _training(
        0, "Seeds the weights, the shuffling and the augmentation.", _SEED, common=True
    )
    init_from: str | None = _training(None, "A run whose weights this one starts from.", PLACE)
    continue_from: str | None = _training(
        None, "A run that this one takes further, to --steps or --epochs in all.", PLACE
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Validating:
    """Validation and test"""

    eval_every: int | None = setting(
        None, "Steps between validations. By default whole epochs, of 200 or more.", POSITIVE
    )
    monitor: str | None = setting(
        None,
        "The validation score that picks a checkpoint or a trial: accuracy, which is the default, "
        "loss, balanced_accuracy, macro_f1, auroc, or one such as recall:CLASS. Masks have dice, "
        "iou and loss.",
    )
    keep_best: bool = _training(False, "The model is the one that was best in validation.")
    patience: int | None = _training(
        None, "Stops after so many validations without a gain, and keeps the best.", POSITIVE
    )
    eval_routing_iters: int | None = _training(
        None, "Routing iterations in validation and test. By default as in training.", ITERATIONS
    )
    eval_limit: int | None = _training(
        None, "Caps the validation and test examples, with each class in proportion.", POSITIVE
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss:
    """Loss"""

    loss: str = _training(
        "margin",
        "The loss of the classes. Masks take cross_entropy, or dice, which adds a soft Dice loss.",
        one_of("margin", "spread", "cross_entropy", "dice"),
        varies=True,
    )
    class_weights: str = _training(
        "none", "With balanced, each class weighs the same in training.", one_of("none", "balanced")
    )
    m_plus: float = _training(0.9, "Length from which a present class costs nothing.", FRACTION)
    m_minus: float = _training(0.1, "Length up to which an absent class costs nothing.", FRACTION)
    down_weight: float = _training(0.5, "Weight of absent classes in the loss.", NOT_NEGATIVE)
    spread_start: float = _training(0.2, "The spread loss's margin at the first step.", FRACTION)
    spread_end: float = _training(
        0.9, "The spread loss's margin at the last step, and in evaluation.", FRACTION
    )
    reconstruction_weight: float | None = _training(
        None,
        "Multiplies the sum of squared pixel errors. By default 0.392 / the values in an image, "
        "which is the paper's 0.0005 on MNIST.",
        NOT_NEGATIVE,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmenting:
    """Augmentation"""

    max_shift: int = _training(
        2, "Training images move by up to this many pixels.", NOT_NEGATIVE, varies=True
    )
    fill: str = _training(
        "zeros", "What a shift or a warp uncovers.", one_of("zeros", "edge"), varies=True
    )
    max_turn: float = _training(0.0, "Training images turn by up to this many degrees.", _DEGREES)
    max_stretch: float = _training(
        0.0, "Training images' height and width each change by up to this share.", _DECAY
    )
    elastic: float = _training(
        0.0, "Training images bend smoothly, by about this many pixels.", NOT_NEGATIVE
    )
    crop: int | None = _training(
        None,
        "The side of a square that is cut out: anywhere in training, else central. Masks are "
        "scored whole.",
        POSITIVE,
        varies=True,
    )
    flip: bool = _training(False, "Mirror half of the training images.", varies=True)
    brightness: float = _training(
        0.0, "Training images brighten or darken up to this.", FRACTION, varies=True
    )
    contrast: float = _training(
        0.0, "Training images' contrast changes by up to this share.", FRACTION, varies=True
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Running:
    """Running and saving"""

    workdir: str | None = setting(
        None, "The folder for the results. By default one in runs/.", PLACE, common=True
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
    checkpoint_seconds: float = setting(60.0, "Seconds between checkpoints.", POSITIVE)
    checkpoint_every: int | None = setting(None, "Also saves every so many steps.", POSITIVE)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints are kept.", POSITIVE)
    keep_every: int | None = setting(
        None, "Also saves every so many steps, and keeps those checkpoints.", POSITIVE
    )
    steps_per_call: int | None = setting(
        None,
        "Steps that a device takes for each call from the host. By default 1, or 16 in a sweep on "
        "several accelerators.",
        _CALL,
    )
    profile_steps: int = setting(0, "Records a profiler trace of this many steps.", NOT_NEGATIVE)
    trust_code: bool = setting(False, "Lets an earlier run import the code that it names.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class All(Running, Augmenting, Loss, Validating, Training, Model, Data):
    """The data, the model and the training are a run's identity. The rest may change later."""
