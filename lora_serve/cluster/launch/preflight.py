"""Refuses a start that cannot succeed, before the half minute that a start takes."""

import os
import socket
import tempfile

import psutil

from lora_serve.adapters.names import require_loadable
from lora_serve.adapters.storage.fetch import kind_of
from lora_serve.adapters.storage.filesystem import open_url
from lora_serve.cluster.launch.announce import say
from lora_serve.config import ServerConfig
from lora_serve.errors import AdapterError, ConfigError, LoraServeError

_GIB = 2**30


def require_free_port(host: str, port: int) -> None:
    """Refuse a port that is in use, which HAProxy would share with the other server in silence."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from None


def require_memory(config: ServerConfig) -> None:
    """Refuse a CPU pool that the machine cannot hold, and warn if the pools may not all fit."""
    may_use_gpus = config.kernel_backend != "cpu" and os.path.exists("/dev/nvidiactl")
    if may_use_gpus or not config.pool_memory:
        return
    memory = psutil.virtual_memory()
    asked = f"--pool-memory is {config.pool_memory / _GIB:.1f} GiB"
    present = (
        f"this machine has {memory.total / _GIB:.1f} GiB, "
        f"{memory.available / _GIB:.1f} of them free"
    )
    if config.pool_memory > memory.total:
        raise ConfigError(f"{asked}, but {present}")
    num_shards = config.replicas * config.tensor_parallel_size
    if config.pool_memory * num_shards > memory.available:
        say(f"Memory may run out as the pools fill: {asked}, times {num_shards}, and {present}")


def require_modules(config: ServerConfig) -> None:
    """Refuse an entry of `lora_modules` that has a bad name, or a folder that is not there."""
    for name, path in config.lora_modules.items():
        try:
            require_loadable(name, config.base_name)
            if kind_of(path) == "folder" and not os.path.isdir(path):
                raise AdapterError(f"{path!r} is not a folder")
        except LoraServeError as error:
            raise ConfigError(f"lora_modules: {name!r}: {error}") from None


def require_state_dir(location: str) -> None:
    """Refuse a folder that cannot be written, or a URL that no installed package can open."""
    if "://" in location:
        open_url(location)
        return
    try:
        os.makedirs(location, exist_ok=True)
        tempfile.TemporaryFile(dir=location).close()
    except OSError as error:
        raise ConfigError(f"cannot write to state_dir {location!r}: {error.strerror}") from None


def require_gpus(config: ServerConfig) -> None:
    """Refuse to ask the embedded cluster for more GPUs than it has. Serve would wait for ever."""
    import ray

    from lora_serve.cluster.app import uses_gpus

    num_needed = config.replicas * config.tensor_parallel_size
    num_present = ray.cluster_resources().get("GPU", 0)
    if uses_gpus(config.kernel_backend) and num_needed > num_present:
        raise ConfigError(
            f"every shard needs a GPU: that is {num_needed}, and this machine has {num_present:.0f}"
        )
