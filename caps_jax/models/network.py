"""What the runner asks of any network. Each one's file overrides what differs."""

from typing import Any, ClassVar

from flax import nnx

from caps_jax.support.options import Options

Path = tuple[str | int, ...]


class Network(nnx.Module):
    """A model that a run can hold.

    Attributes:
        task: What it is trained to do, by its name in `tasks/table.py`.
        title: What a report calls it.
        recipe: Its defaults for the runner's settings, where they are not those of its arguments.
        mnist_epochs: Its default length on MNIST.
        only_routing: The value of --routing that it alone has, and it has no other.
        is_matched: Whether it takes its size and its budget from the network that --match names.
        takes_any_size: Whether it is trained on any --crop, and is then given whole images.
        option_docs: The help for its arguments that are no settings of the runner's.
    """

    task: ClassVar[str] = "classification"
    title: ClassVar[str] = "Capsule network"
    recipe: ClassVar[Options] = {}
    mnist_epochs: ClassVar[float] = 1.0
    only_routing: ClassVar[str | None] = None
    is_matched: ClassVar[bool] = False
    takes_any_size: ClassVar[bool] = False
    option_docs: ClassVar[dict[str, str]] = {}

    image_shape: tuple[int, ...]

    @staticmethod
    def recipe_for_own_images(photos: bool) -> Options:
        """Further defaults, for data that its paper did not use."""
        return {}

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        """The settings that have no effect on a network with these arguments."""
        return set()

    def trace(self, images: Any) -> Any:
        """What the last routing does with `[B, H, W, C]`, if `stored_votes` is not 0."""
        raise NotImplementedError

    def stored_votes(self) -> int:
        """How many numbers `trace` holds for one image, or 0 if there is nothing to see."""
        return 0

    def outline(self) -> list[str]:
        """The stages, in a few words each."""
        return [type(self).__name__]

    def class_axes(self) -> dict[Path, int]:
        """The axis that the classes divide among them, in the weights that have one."""
        return {}
