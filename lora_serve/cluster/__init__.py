"""The Ray Serve application. This is the only package that imports Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: dict[str, Any]) -> "Application":
    """Build the application, as the `import_path` of a Serve config.

    `args` are the flags of `lora-serve serve`, with underscores.
    """
    # Ray reads its settings on import, and the launcher sets them after it imports this package.
    from lora_serve.cluster.app import assemble
    from lora_serve.cluster.rollout import prepare_setup

    return assemble(prepare_setup(args))
