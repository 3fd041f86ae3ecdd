"""Finds a base model in a folder or on the Hub, and reads its config."""

import glob
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora_serve.checkpoint.eos_tokens import read_eos_tokens
from lora_serve.checkpoint.families import FAMILIES, WRAPPERS
from lora_serve.checkpoint.families.settings import check_per_layer_config
from lora_serve.checkpoint.files import CONFIG, preferred_weights, read_json, weight_names
from lora_serve.checkpoint.quantization.config import read_quantization
from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError, OutageError

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model"]
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True, slots=True)
class ModelLocation:
    """A model that any node can find: a folder, or a Hub repository at one commit."""

    source: str
    """The folder's real path, or the repository's name."""
    commit: str | None
    """None for a folder."""
    spec: ModelSpec

    @classmethod
    def find(cls, model: str) -> "ModelLocation":
        """Read the config of `model`. The weights are not fetched."""
        folder = Path(model).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()), None, read_spec(folder))
        repository, _, revision = model.partition("@")
        folder = _download(repository, revision or None)
        return cls(repository, folder.name, read_spec(folder))

    def folder(self, *, weights: bool) -> Path:
        """Return the model's folder on this node, after downloading any files that it lacks."""
        if self.commit is None:
            return Path(self.source)
        folder = _download(self.source, self.commit)
        if weights:
            # Whether the preferred file exists decides whether an index counts.
            _download(self.source, self.commit, preferred_weights(folder))
            _download(self.source, self.commit, *weight_names(folder))
        return folder


def read_spec(folder: Path) -> ModelSpec:
    """Build the spec of the model in `folder`, or say why the model cannot be served."""
    settings = read_json(folder / CONFIG)
    _check_supported(settings)
    family = settings["model_type"]
    quantization = read_quantization(settings)

    # Slow to import, and workers are handed the finished spec.
    from transformers import CONFIG_MAPPING

    try:
        config = CONFIG_MAPPING[family].from_dict(dict(settings))
        check_per_layer_config(config.get_text_config())
        eos_tokens = read_eos_tokens(folder, config.get_text_config())
        spec = FAMILIES[family](config)
    except ConfigError:
        raise
    except Exception as error:  # transformers raises many kinds for a bad field
        raise ConfigError(f"{folder / CONFIG} is not valid: {error}") from error
    pad_token_id = getattr(config.get_text_config(), "pad_token_id", None)
    return replace(
        spec,
        eos_token_ids=eos_tokens.served,
        configured_eos_token_ids=eos_tokens.configured,
        pad_token_id=pad_token_id if isinstance(pad_token_id, int) else None,
        quantization=quantization,
    )


def _check_supported(settings: dict[str, Any]) -> None:
    """Refuse another architecture, or a model that does not generate."""
    family = settings.get("model_type")
    if family is None:
        raise ConfigError(f"{CONFIG} has no model_type; it must be one of: {', '.join(FAMILIES)}")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ConfigError(
            f"architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    architectures = settings.get("architectures") or []
    endings = _CAUSAL_ENDINGS + (("ForConditionalGeneration",) if family in WRAPPERS else ())
    for architecture in architectures if isinstance(architectures, list) else [architectures]:
        if not str(architecture).endswith(endings):
            raise ConfigError(
                f"architecture {architecture!r} is not a causal language model; if it can "
                f"generate, remove `architectures` from {CONFIG}"
            )


def _download(repository: str, revision: str | None, *weights: str) -> Path:
    """Download the text files, and those of `weights` that exist. Return the snapshot's folder."""
    from huggingface_hub import constants, errors, snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    patterns = [*_TEXT_FILES, *map(glob.escape, weights)]
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        advice = "accept its terms on the Hub, and set HF_TOKEN to that account's token"
        raise ConfigError(f"{repository} is gated; {advice}") from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(f"{repository} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        reason = "the Hub lacks it or denies access; a private repository needs HF_TOKEN"
        raise ConfigError(f"{repository!r} is not a folder, and {reason}") from error
    except Exception as error:  # the Hub client's errors have no common base
        reason = " ".join(str(error).split())[:500]
        is_final = constants.HF_HUB_OFFLINE or isinstance(error, errors.HFValidationError)
        raise (ConfigError if is_final else OutageError)(
            f"{repository!r} is not a folder, and the Hub did not give it: {reason}"
        ) from error
