"""A run's settings as one value, and the description that config.json keeps of them."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from caps_jax.data import ranges
from caps_jax.data.augment import Augmentation
from caps_jax.data.dataset import Dataset
from caps_jax.data.source import Reading
from caps_jax.extensions import names, sources
from caps_jax.models import kinds
from caps_jax.models.network import Network
from caps_jax.models.saved import Description
from caps_jax.models.segmenter import Segmenter
from caps_jax.models.stemmed import STEMS
from caps_jax.pretrained import hub
from caps_jax.routing.function import RoutingFunction
from caps_jax.support.errors import RunError
from caps_jax.support.options import Options, frozen, is_plain, like_default
from caps_jax.support.settings import check
from caps_jax.training import settings
from caps_jax.training.identity import Settings, always_described
from caps_jax.training.options import ARGUMENTS, defaults_of_part

_PAPER_WEIGHT_PER_MEAN = 0.0005 * 784
_MAX_STEPS = 2**31 - 1  # The step counter is an int32.
_SELECTING = ("eval_every", "monitor")  # The result depends on these only if the best is kept.

FIELDS = {field.name: field for field in dataclasses.fields(settings.All)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(settings.All):
    """Every setting of a run. `options` has those that belong to its model, stem or routing."""

    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, given: Settings) -> "Config":
        options = tuple((k, frozen(x)) for k, x in sorted(given.items()) if k not in FIELDS)
        return cls(options=options, **{name: x for name, x in given.items() if name in FIELDS})

    def __post_init__(self) -> None:
        check(self)
        if self.stem not in STEMS and Path(self.stem).expanduser().is_dir():
            object.__setattr__(self, "stem", names.HUB + self.stem)  # A folder is pretrained too.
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
    def network(self) -> type[Network]:
        """The class that has the model's task and recipe."""
        return kinds.class_of(self.model, self.task)

    @property
    def has_masks(self) -> bool:
        """Whether the data's labels are masks. It holds before the model has its default."""
        return (self.task or self.network.task) == Segmenter.task

    @property
    def selects(self) -> bool:
        """Whether the model is the one that was best in validation."""
        return self.keep_best or self.patience is not None

    def total_steps(self, dataset: Dataset) -> int:
        steps = self.steps or self.epochs * dataset.train.size / self.batch_size
        if steps > _MAX_STEPS:
            raise RunError(f"a run has at most {_MAX_STEPS:,} steps: lower --steps or --epochs")
        return math.ceil(steps)

    def reading(self, edition: int) -> Reading:
        settings = {name: getattr(self, name) for name in Reading.settings()}
        settings |= {
            "exclude": tuple(self.exclude),
            "pixel_range": ranges.parse(self.pixel_range or ""),
        }
        return Reading(edition=edition, masks=self.has_masks, **settings)

    @property
    def augmentation(self) -> Augmentation:
        names = (field.name for field in dataclasses.fields(Augmentation))
        return Augmentation(**{name: getattr(self, name) for name in names})

    def cropped(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The network's input, for images of this shape."""
        crop = None if self.network.takes_any_size else self.crop
        return (crop, crop, image_shape[2]) if crop else image_shape

    def weight_of_reconstruction(self, image_shape: tuple[int, ...]) -> float:
        if self.reconstruction_weight is None:
            return _PAPER_WEIGHT_PER_MEAN / math.prod(self.cropped(image_shape))
        return self.reconstruction_weight

    def arguments(self) -> Options:
        """The settings that the network has a use for, as it takes them."""
        takes = kinds.defaults_of(self.model)
        taken = {name: self._argument(name) for name in ARGUMENTS if name in takes}
        taken |= self.options_of("model")
        unused = _unused_by(kinds.rule_of(self.routing)) if self.part_named("routing") else ()
        return {name: x for name, x in taken.items() if name not in unused}

    @property
    def traces_agreement_scale(self) -> bool:
        """The user's own code may do anything with the scale, so it is given the number."""
        has_own_code = any(names.is_own(self.part_named(role)) for role in names.ROLES)
        return not has_own_code and "agreement_scale" in self.arguments()

    def part_named(self, role: str) -> str | None:
        """The model, stem or routing, if the network takes one."""
        takes = role == "model" or role in kinds.defaults_of(self.model)
        name = getattr(self, role)
        return name if takes and name not in settings.ONLY_ROUTINGS else None

    def backbone(self) -> dict[str, Any] | None:
        """What config.json keeps of a pretrained stem. It may be downloaded."""
        return hub.about(self.stem) if names.is_pretrained(self.part_named("stem")) else None

    def options_of(self, role: str) -> Options:
        """The value of each keyword option of the model, the stem or the routing."""
        name, given = self.part_named(role), dict(self.options)
        return {
            option: self._argument(option)
            if option in ARGUMENTS
            else as_json(like_default(option, given.get(option, default), default))
            for option, default in (defaults_of_part(role, name) if name else {}).items()
        }

    def describe(self, dataset: Dataset) -> Description:
        """The run's identity, which is what config.json holds.

        A setting that is newer than the format is left out while it has its default, which must
        keep the old behaviour. So saved runs keep their names, and resume.
        """
        always = always_described(self.model)

        def changed(values: Options, defaults: Options, owner: str = "") -> Options:
            def is_kept(name: str) -> bool:
                return (
                    names.is_own(owner) or name in always or frozen(values[name]) != defaults[name]
                )

            return {name: values[name] for name in filter(is_kept, values)}

        usual = {name: field.default for name, field in FIELDS.items()}
        training = {
            k: getattr(self, k) for k, x in FIELDS.items() if x.metadata.get("part") == "training"
        }
        training |= {k: getattr(self, k) for k in _SELECTING if self.selects}
        data = {"dataset": dataset.name, "data_digest": dataset.digest}
        start = {"init_digest": dataset.init_digest} if dataset.init_digest else {}
        parts = {role: name for role in names.ROLES if (name := self.part_named(role))}
        options = {
            role: changed(self.options_of(role), defaults_of_part(role, name), name)
            for role, name in parts.items()
            if role != "model"
        }
        return Description(
            model=self.model,
            arguments=changed(self.arguments(), kinds.defaults_of(self.model), self.model),
            image_shape=list(self.cropped(dataset.image_shape)),
            input_shape=list(dataset.image_shape),
            class_names=list(dataset.class_names),
            multi_label=dataset.multi_label,
            training=data | changed(training, usual) | start,
            pixel_range=list(dataset.pixel_range) if dataset.pixel_range else None,
            options={role: x for role, x in options.items() if x} or None,
            sources={x: sources.digest(x) for x in parts.values() if names.is_own(x)} or None,
            backbone=self.backbone(),
        )

    def _argument(self, name: str) -> Any:
        """A setting as a network takes it."""
        value = getattr(self, name)
        if name == "decoder_hidden":
            return [int(width) for width in value.split(",")]
        return None if (name, value) == ("decoder", "none") else value


def _unused_by(rule: Any) -> set[str]:
    """Returns the settings that a routing has no use for, or that are its own options."""
    is_function = isinstance(rule, RoutingFunction)
    unscaled = is_function or rule.passes == 1 or "agreement_scale" in rule.options()
    scales = {"agreement_scale", "learn_agreement_scale"} if unscaled else set()
    return scales | ({"routing_iters"} if rule.passes else set())


def as_json(value: Any) -> Any:
    return [*map(as_json, value)] if isinstance(value, tuple) else value


def as_settings(arguments: Options) -> Settings:
    """Undoes `Config.arguments`. An argument that is left to the network is left out."""
    found = {name: frozen(x) for name, x in arguments.items() if is_plain(x) and x is not None}
    if "decoder" in arguments:
        found["decoder"] = arguments["decoder"] or "none"
    if "decoder_hidden" in found:
        found["decoder_hidden"] = ",".join(map(str, found["decoder_hidden"]))
    return found


def model_settings(description: Description) -> Settings:
    """The settings that `describe` made a network's description from."""
    options = {k: x for part in (description.options or {}).values() for k, x in part.items()}
    training = {k for k, x in FIELDS.items() if x.metadata.get("part") == "training"}
    misplaced = description.training.keys() & FIELDS.keys() - {*training, *_SELECTING, "dataset"}
    misplaced |= (description.arguments | options).keys() & FIELDS.keys() - {*ARGUMENTS}
    if misplaced := misplaced | (options.keys() & {*names.ROLES}):
        raise RunError(f"config.json is damaged: it holds the unknown key {min(misplaced)!r}")
    own = {"model": description.model, "crop": description.training["crop"]}
    own |= {name: x for name, x in description.training.items() if name == "task"}
    return as_settings(description.arguments | options) | own
