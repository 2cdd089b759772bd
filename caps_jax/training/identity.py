"""What makes two runs the same run: the settings that each describes, and those that it uses."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from caps_jax.extensions.names import is_pretrained
from caps_jax.models.kinds import NETWORKS
from caps_jax.models.saved import Description

Settings = dict[str, Any]

# What config.json holds even at its default. Saved runs' names depend on it, so it never changes.
# A newer model needs no row.
_TRAINING = (
    "epochs steps batch_size learning_rate schedule warmup adam_b1 adam_b2 loss m_plus m_minus "
    "down_weight spread_start spread_end reconstruction_weight max_shift fill crop flip brightness "
    "contrast seed init_from eval_routing_iters eval_limit"
)
_CLASSIFIER = "standardize dtype precision"
_VECTORS = (
    f"{_CLASSIFIER} routing routing_iters stop_gradient routing_bias leaky primary_types "
    "primary_dim class_dim vote_scale decoder decoder_hidden"
)
_ARGUMENTS = {
    "capsnet": f"{_VECTORS} stem conv_features conv_gain primary_gain share_weights",
    "efficient": _VECTORS,
    "deep": _VECTORS,
    "matrix": f"{_CLASSIFIER} routing_iters conv_features primary_types hidden_types",
    "cnn": f"{_CLASSIFIER} dropout conv_features",
    "matched_cnn": f"{_CLASSIFIER} dropout parameters",
    "segcaps": (
        f"{_CLASSIFIER} routing routing_iters decoder conv_layers conv_features primary_types "
        "primary_dim class_dim kernel_size"
    ),
    "unet": f"{_CLASSIFIER} conv_features",
    "transforming_autoencoder": (
        "dtype precision transform num_capsules recognition_units generation_units"
    ),
}
_NEWER = "routing routing_iters stem decoder"  # Others read these.
_MOVES = ("max_shift", "max_turn", "max_stretch", "elastic")

# For each setting that other settings can leave without effect: when it has one.
_MATTERS: dict[str, Callable[[Settings], object]] = {
    "eval_routing_iters": lambda x: "routing_iters" in x,
    **dict.fromkeys(("m_plus", "m_minus", "down_weight"), lambda x: x["loss"] == "margin"),
    **dict.fromkeys(("spread_start", "spread_end"), lambda x: x["loss"] == "spread"),
    "adam_b2": lambda x: x.get("optimizer") != "sgd",
    "keep_best": lambda x: "patience" not in x,
    "finetune": lambda x: is_pretrained(x.get("stem")),
    "finetune_rate": lambda x: is_pretrained(x.get("stem")) and x.get("finetune"),
    "fill": lambda x: any(map(x.get, _MOVES)),
}


def always_described(model: str) -> set[str]:
    return {*_TRAINING.split(), *_ARGUMENTS.get(model, _NEWER).split()}


def folder_name(description: Description) -> str:
    """A name that follows from the settings, so the same command finds it and no other does."""
    digest = hashlib.sha256(json.dumps(description.as_json(), sort_keys=True).encode()).hexdigest()
    name = re.sub(r"\W+", "-", description.training["dataset"])[:50]
    return f"{name}-{digest[:12]}"


def without_effect(description: Description) -> set[str]:
    """The settings that the others leave no say. It imports none of a user's code."""
    settings = description.arguments | description.training
    network = NETWORKS.get(description.model)
    idle = network.idle(description.arguments) if network else set()
    return idle | {name for name, matters in _MATTERS.items() if not matters(settings)}


def identity(description: Description) -> Settings:
    """All that the result depends on. A name is left out where a digest stands for it."""
    fields = description.as_json()
    options = {
        f"the {r}'s {k}": x
        for r, part in fields.pop("options", {}).items()
        for k, x in part.items()
    }
    options |= {f"the source of {name}": x for name, x in fields.pop("sources", {}).items()}
    settings = fields.pop("arguments") | fields.pop("training") | fields | options
    names = {"dataset", *(("init_from", "continue_from") if "init_digest" in settings else ())}
    left_out = {"stem"} if description.backbone else set()
    left_out |= without_effect(description) | names
    return {name: x for name, x in settings.items() if name not in left_out}


def key_of(description: Description, *left_out: str) -> str:
    """The identity as text, in which 1 and 1.0 are the same."""
    kept = {name: x for name, x in identity(description).items() if name not in left_out}
    return json.dumps(json.loads(json.dumps(kept), parse_int=float), sort_keys=True)


def training_key(description: Description) -> str:
    """Runs with the same key reach the same weights, and differ at most in how they are scored."""
    selects = description.training.keys() & {"keep_best", "patience"}
    return key_of(description, *(() if selects else ("eval_routing_iters", "eval_limit")))


def differing(theirs: Description, ours: Description) -> set[str]:
    a, b = identity(theirs), identity(ours)
    return {name for name in a | b if a.get(name) != b.get(name)}


def differences(theirs: Description, ours: Description) -> list[str]:
    """What sets two descriptions apart, in words. Nothing does if they are the same run."""
    a, b = identity(theirs), identity(ours)
    digests = {
        "data_digest": "the images, labels or splits differ",
        "backbone": "the pretrained stems differ",
        "init_digest": "the weights that it starts from differ",
        **{name: f"{name} has changed" for name in a.keys() & b if name.startswith("the source")},
    }
    return [
        digests.get(name) or f"{name} is {a.get(name, 'unset')}, not {b.get(name, 'unset')}"
        for name in b | a
        if a.get(name) != b.get(name)
    ]
