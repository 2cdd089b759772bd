"""A run's network and compiled steps. Trials that differ only in traced settings share one."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from caps_jax.config.networks import network_spec
from caps_jax.config.parts import option_values, training_parts
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Batches, Dataset, Split
from caps_jax.data.kind import Kind
from caps_jax.data.splits import record as split_record
from caps_jax.kernels import table
from caps_jax.kernels.layout import even_block
from caps_jax.models.backbones import hub
from caps_jax.support import console
from caps_jax.support.console import format_shape
from caps_jax.support.errors import RunError, as_run_error, some_of
from caps_jax.support.memory import device_bytes, in_words, make_room, room_for_step
from caps_jax.support.settings import Options
from caps_jax.tasks.task import Hyperparameters, Monitor, Task
from caps_jax.training import autotune, features, health, hosts
from caps_jax.training.parallel import Feeding, Steps
from caps_jax.training.step import Learner, State, TracedOptions, make_task, with_model
from caps_jax.training.timetable import Timetable

Say = Callable[..., None]

_BYTES_PER_PARAMETER = 16  # at least: the weight, its gradient and Adam's two moments
MAX_STEPS_PER_CALL = 64  # by default, on an accelerator

# A call takes at most so many values of input. That bounds its memory, and the wait for a stop.
_VALUES_PER_CALL = 2**25
_MAX_EVAL_BATCHES, _CPU_EVAL_EXAMPLES = 16, 128
_HELD_SHARE = 1 / 4  # the most of a device's memory that the data may take


class Program:
    """Builds a run's network and steps, and refuses settings that the data or devices rule out.

    Args:
        config, dataset: The resolved settings, and the data.
        one_device: Whether each run takes one device, as in a sweep, and not all of them.
        task_cls: A class to use in place of the one that --task names.
        traced: Options of a user's code that the steps take as arrays, as they do `config.seed`.

    Attributes:
        learner: The steps that train. If `on_features`, their input is a frozen stem's features.
        image_learner: The same steps, always with images as their input.
        crop_size: What images at their own sizes are cut to for a training step.
        shapes: The shapes and types of the training state.
        feeding: How the devices get their batches.
    """

    learner: Learner
    _steps: dict[tuple[Any, ...], Steps]  # by their devices and their feeding

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        one_device: bool = False,
        task_cls: type[Task] | None = None,
        traced: TracedOptions = (),
    ) -> None:
        self.config, self.dataset, self._traced = config, dataset, traced
        self._raced: dict[Any, str] = {}  # The winner for each layer, by its path.
        by_host = sorted(jax.devices(), key=lambda device: device.process_index)
        self.devices = jax.local_devices()[:1] if one_device else by_host
        _check_fit(config, dataset, len(self.devices))
        self.implementation, self.hardware = hosts.choose_back_end(
            config.implementation, config.dtype
        )
        # On a GPU each layer chooses by its sizes. Elsewhere, naming the back end spares tracing
        # the others.
        is_left_open = self.implementation == "gpu" and not config.implementation
        self._named_implementation = None if is_left_open else self.implementation
        self.timetable = Timetable(config, dataset.train.size, is_trial=one_device)
        self.total_steps = self.timetable.total_steps
        self.task = make_task(config, dataset.class_names, dataset.class_counts, task_cls)
        self.task.check_data(dataset)
        self.monitor = Monitor(config.monitor)
        self._spec = network_spec(config, dataset)
        with as_run_error():
            self._model = self._model_shapes()
        self.on_features = False
        self._lines_on_stem: list[str] = []
        if self._spec.backbone and not config.finetune:
            self.on_features, line = features.can_precompute(self._model, self.task, dataset)
            self._lines_on_stem = [line]
        self._make_learners()
        self.features: object = None  # This keeps them in memory for a sweep's next trial.
        self.autotune_lines: list[str] = []
        self.shapes: State = jax.eval_shape(self.learner.initial_state, self._model)
        self.parameters = sum(x.size for x in jax.tree.leaves(self.shapes.params))
        self.probe_size = health.probe_size(self._model, config)
        self.crop_size = self.task.crop_size(self._model)
        self.feeding = self._plan_feeding()
        self._initial_state = jax.jit(self._new_state)
        self._lock = threading.Lock()
        self._is_prepared = self._is_measured = False
        _check_memory(_BYTES_PER_PARAMETER * self.parameters, dataset)

    @functools.cached_property
    def split_files(self) -> dict[str, bytes]:
        """The contents of each run's record of its splits, by the files' names."""
        return split_record.split_files(self.dataset)

    @functools.cached_property
    def test_copies(self) -> np.ndarray:
        """Which test images have trained the run, or a run that it starts from."""
        return self.dataset.copied("test")

    def steps_on(self, devices: Sequence[Any]) -> Steps:
        key = tuple(devices), self.feeding
        if key not in self._steps:
            self._steps[key] = Steps(self.learner, devices, self.feeding)
        return self._steps[key]

    def prepare(self, say: Say = console.say) -> None:
        """Says what will be trained, and autotunes the routing. Later calls do nothing."""
        with self._lock:
            if not self._is_prepared:
                say(*self.dataset.notes, *self.summary())
                self._autotune(say)
            self._is_prepared = True

    def compile(self, devices: Sequence[Any], say: Say = console.say) -> None:
        """Compiles the training step for these devices, and refuses one that would not fit."""
        with jax.default_device(self.steps_on(devices).group.local_device):
            self.prepare(say)
        needed = self._compile(devices)
        if self.feeding.held and needed + self._held_bytes(["validation"]) > _room(self.dataset):
            self.feeding = self.feeding._replace(held=0)
            needed = self._compile(devices)
        with self._lock:
            if not self._is_measured:
                say(f"Memory: the compiled step takes {in_words(needed)} on each device")
                if self.feeding.steps > 1:
                    source = "data on the device" if self.feeding.held else "batches that it sends"
                    say(f"The host starts {self.feeding.steps} steps at a time, on {source}")
                _check_memory(needed, self.dataset)
            self._is_measured = True

    def hyperparameters(self, config: Config) -> Hyperparameters:
        """Returns what the steps take as arrays, for one of the runs that share them."""
        options: dict[str, Options] = {}
        for role, name in self._traced:
            options.setdefault(role, {})[name] = option_values(config, role)[name]
        return Hyperparameters.of(config, options)

    def as_text(self) -> str:
        """Returns the StableHLO of the initial state, and of a step of training and evaluation."""
        steps, hyper = Steps(self.image_learner, self.devices), self.hyperparameters(self.config)
        batch = self._example_batch(self.crop_size)
        scored = self._example_batch(self.dataset.image_shape)
        programs = (
            self._initial_state.lower(hyper),
            steps.lower(self.shapes, hyper, batch),
            steps.lower_evaluation(self.shapes._replace(optimizer=None), hyper, scored),
        )
        return "".join(program.as_text() for program in programs)

    def initial_state(self, config: Config) -> State:
        """Returns the state of a run before its first step, on the host."""
        # Always on the same device, so that it is compiled once.
        with self._lock, jax.default_device(jax.local_devices()[0]):
            state = jax.device_get(self._initial_state(self.hyperparameters(config)))
        if not self._spec.backbone:
            return state
        weights = hub.weights(self.config.stem, self._model.stem)
        return with_model(state, {"stem": {"weights": weights}})

    def summary(self) -> list[str]:
        """Returns a line each on the data, the network and the training."""
        data, model, batch_size = self.dataset, self._model, self.config.batch_size
        limit, counts = self.config.eval_limit or math.inf, []
        for name, split in data.splits.items():
            scored = f"{limit:,} of " if name != "train" and limit < split.size else ""
            counts.append(f"{scored}{split.size:,} {name}")
        sizes = ", ".join(counts)
        kind = "series of" if data.kind is Kind.SERIES else "images of"
        if data.kind.is_tiled:
            kind = "images at their own size, scored in tiles of"
        own = "".join(f"; --{k}={x}" for k, x in training_parts(self.config).items())
        stages = " -> ".join([format_shape(model.image_shape), *model.outline()])
        return [
            f"Data: {sizes} {kind} {format_shape(data.image_shape)} in "
            f"{len(data.class_names)} classes ({some_of(data.class_names, 10)})",
            *self.task.describe_data(data),
            f"Network: {stages}; {self.parameters:,} parameters",
            *self._lines_on_stem,
            f"Training: {self.total_steps:,} steps of {batch_size}; {self.task.augmentation}{own}",
        ]

    def _compile(self, devices: Sequence[Any]) -> int:
        """Compiles the training steps, and returns the bytes that they take on each device."""
        batch = self._example_batch(self.crop_size)
        if self.on_features:
            batch = batch._replace(images=np.zeros((batch.size, *self._model.feature_shape), "f4"))
        hyper = self.hyperparameters(self.config)
        memory = self.steps_on(devices).compile(self.shapes, hyper, batch).memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes

    def _example_batch(self, crop_size: Sequence[int]) -> Split:
        first = self.dataset.train.take(np.zeros(self.config.batch_size, int))
        batches = Batches(first, first.size, 0, crop_size)  # Any seed gives the same shapes.
        return batches.after(0, 1).take(0)

    def _new_state(self, hyper: Hyperparameters) -> State:
        model = self._build(hyper.seed, hyper.options.get("routing"))
        # A module that keeps a traced option holds an array that its plain self does not.
        known = {path for path, _ in nnx.to_flat_state(self.shapes.variables)}
        variables = nnx.state(model, lambda path, _: path in known)
        return self.learner.initial_state(model)._replace(variables=variables)

    def _plan_feeding(self) -> Feeding:
        """Plans many batches a call, from data on the devices if it fits there.

        A CPU would gain nothing by that in training, so by default it takes one batch a call from
        the host. It scores several small batches a call.
        """
        config, data = self.config, self.dataset
        is_cpu = jax.default_backend() == "cpu" and not config.steps_per_call
        usual = _CPU_EVAL_EXAMPLES // config.batch_size if is_cpu else MAX_STEPS_PER_CALL
        most = config.steps_per_call or usual
        outputs = len(data.class_names) if data.has_masks else 1  # for each value of the input
        fitting = max(1, _VALUES_PER_CALL // (config.batch_size * math.prod(data.image_shape)))
        scored = min(data.validation.size or data.test.size, config.eval_limit or math.inf)
        most_scored = min(most, _MAX_EVAL_BATCHES, fitting // outputs)
        eval_batches = even_block(math.ceil(scored / config.batch_size), most_scored)
        if is_cpu or most == 1:
            return Feeding(eval_batches=eval_batches)
        # The memory is counted in whole GiB, so that all hosts agree.
        room = _HELD_SHARE * (device_bytes() // 2**30 * 2**30)
        is_held = not data.kind.is_tiled and self._held_bytes(["train", "validation"]) <= room
        return Feeding(
            steps=self.timetable.steps_per_call(min(most, fitting)),
            eval_batches=eval_batches,
            held=data.train.size if is_held else 0,
        )

    def _held_bytes(self, names: list[str]) -> int:
        """Returns the memory that some splits take on a device."""
        splits = [self.dataset.splits[name] for name in names]
        if self.on_features:
            return 4 * math.prod(self._model.feature_shape) * sum(x.size for x in splits)
        return sum(x.images.nbytes + x.labels.nbytes for x in splits)

    def _make_learners(self) -> None:
        self._steps = {}
        self.learner = self.image_learner = self._learner(takes_features=False)
        if self.on_features:
            self.learner = self._learner(takes_features=True)

    def _learner(self, takes_features: bool) -> Learner:
        def arranged(model: Any) -> Any:
            for path, layer in nnx.iter_graph(model):
                if path in self._raced:
                    layer.implementation = self._raced[path]
            if takes_features:
                model.take_features()
            return model

        def rebuild(options: Options) -> Any:
            return arranged(self._build(np.uint32(0), options))

        model = arranged(nnx.clone(self._model))
        return Learner.of(model, self.config, self.total_steps, self.task, rebuild)

    def _autotune(self, say: Say) -> None:
        rows = self.config.batch_size // len(self.devices)
        if self.implementation == "gpu":
            self._check_gpu_kernel(rows)
        choices = autotune.tune(self._model, self.config, rows, self.total_steps)
        for path, choice in choices.items():
            self._raced[path] = choice.implementation
            self.implementation = table.back_end_of(choice.implementation)
            self.autotune_lines.append(choice.outcome)
        if choices:
            self._make_learners()
        say(*self.autotune_lines)

    def _check_gpu_kernel(self, rows: int) -> None:
        """Moves the network to "xla" if the kernel is wrong on this device."""
        fault = hosts.run_on_primary_and_broadcast(autotune.gpu_kernel_fault)
        if fault and self.config.implementation:
            raise RunError(f"{fault}: give --implementation=xla")
        if fault:
            self.implementation = self._named_implementation = "xla"
            self.autotune_lines.append(f'Routing on "xla", which is slower, because {fault}')
            self._model = self._model_shapes()
            self._make_learners()
        else:
            self.implementation = autotune.back_end_in_use(self._model, self.config, rows)

    def _model_shapes(self) -> Any:
        return self._spec.shapes(self.config.finetune, implementation=self._named_implementation)

    def _build(self, seed: ArrayLike, routing_options: Options | None = None) -> Any:
        spec = self._spec
        if routing_options:
            arrays = jax.tree.map(jnp.asarray, routing_options)
            options = spec.options | {"routing": spec.options["routing"] | arrays}
            spec = dataclasses.replace(spec, options=options)
        rngs = nnx.Rngs(jax.random.key(seed))
        return spec.build(rngs, self.config.finetune, implementation=self._named_implementation)


def _room(dataset: Dataset) -> int:
    return room_for_step(sum(split.images.nbytes for split in dataset.splits.values()))


def _check_memory(needed: int, dataset: Dataset) -> None:
    room = _room(dataset)
    make_room(needed, room)
    if needed > room:
        raise RunError(
            f"a step needs at least {in_words(needed)}, and a device has {in_words(room)} for it"
            ": lower --batch_size or --image_size, or use --stem=downsampling or --share_weights"
        )


def _check_fit(config: Config, dataset: Dataset, devices: int) -> None:
    if config.batch_size % devices:
        raise RunError(
            f"--batch_size={config.batch_size} does not divide over {devices} devices: "
            f"try {math.ceil(config.batch_size / devices) * devices}"
        )
    if config.batch_size > dataset.train.size and not dataset.kind.is_tiled:
        raise RunError(f"--batch_size must be at most the {dataset.train.size} training images")
    if config.keeps_best and not dataset.validation.size:
        raise RunError("--keep_best and --patience choose by validation: --validation_size is 0")
    side = min(dataset.image_shape[:2])
    if config.max_shift >= side:
        raise RunError(f"--max_shift must be below the images' side of {side} pixels")
    if (config.crop or 0) > side and (config.standardize or not dataset.kind.is_tiled):
        raise RunError(f"--crop must be at most the images' side of {side} pixels")
