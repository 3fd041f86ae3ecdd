"""The adapters that PEFT 0.22 is known to get wrong, so that the server is right to differ."""

from functools import partial
from pathlib import Path

from lora_serve.adapters.convert import experts
from lora_serve.adapters.peft import tinker
from lora_serve.adapters.peft.keys import MEDUSA, is_as_peft_saves_it
from lora_serve.adapters.peft.naming import select_decoder
from lora_serve.adapters.storage.files import LORA_CONFIG, AdapterFiles, read_consistently
from lora_serve.adapters.storage.weight_files import read_weights
from lora_serve.checkpoint.spec import ModelSpec


def known_peft_fault(folder: Path, spec: ModelSpec) -> str | None:
    """Say what PEFT does wrong with this adapter, which must be one that can be served."""
    return read_consistently(folder, partial(_find_fault, spec=spec))


def _find_fault(files: AdapterFiles, spec: ModelSpec) -> str | None:
    if LORA_CONFIG not in files:
        return None
    config = files.read_json(LORA_CONFIG)
    tensors = read_weights(files, files.weight_names()[0])
    for key in sorted(tensors):
        if not is_as_peft_saves_it(key) and MEDUSA not in key:
            return f"it skips tensors whose names have a wrapper or lack its prefix, as {key} does"
    modules = select_decoder(tensors, spec).modules
    if any(tinker.split_projection(path, spec) for path in modules):
        return "it skips Tinker's separate in_proj_q, in_proj_k and in_proj_v"
    if tinker.has_head_under_embedding(modules, spec):
        return "it skips the factors of a tied head that Tinker saved under the embedding's name"
    if not spec.has_experts:
        return None
    if experts.has_old_layout(modules, spec, config.get("peft_version") or ""):
        return "it misreads the transposed layout that it saved fused experts in up to 0.19.0"
    sites = [spec.modules[path].site for path in modules if path in spec.modules]
    if any(site.expert is not None for site in sites):
        if any(layer.mlp.moe and layer.mlp.moe.shared_expert for layer in spec.layers):
            return "it skips this model's experts if they were saved one by one"
        if config.get("use_rslora"):
            return "it scales rsLoRA wrongly on experts that were saved one by one"
        if config.get("lora_dropout"):
            return "it refuses lora_dropout on experts that were saved one by one"
    return None
