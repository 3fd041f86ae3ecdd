"""Several adapters on one request, as one adapter with an identity of its own."""

import hashlib
import math
from collections.abc import Collection, Sequence

from lora_serve.adapters import limits
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo, Digest

_Parts = Sequence[tuple[AdapterInfo, float]]


def weighted_sum(parts: _Parts) -> AdapterInfo:
    """Describe the adapter whose update is the sum of each stored adapter's times its scale.

    The result does not depend on the order of `parts`. No tensor is read here: each worker adds
    the parts up when it loads the sum.
    """
    if not 1 <= len(parts) <= limits.SUM_PARTS:
        raise RequestError(f"adapters must list 1 to {limits.SUM_PARTS} adapters", "adapters")
    if not all(abs(scale) <= limits.SUM_SCALE for _, scale in parts):  # NaN fails too
        raise RequestError(f"a scale must be a number within ±{limits.SUM_SCALE:g}", "adapters")

    infos = {info.digest: info for info, _ in parts}
    scales = _total_scales(parts)
    first = infos[min(scales)]
    if list(scales.values()) == [1]:
        return first
    _require_summable(parts, scales)

    recipe = "sum" + "".join(f" {digest}*{scale.hex()}" for digest, scale in scales.items())
    active = [infos[digest] for digest, scale in scales.items() if scale]
    eos_token_ids = {token_id for info in active for token_id in info.eos_token_ids}
    return AdapterInfo(
        digest=Digest(hashlib.sha256(recipe.encode()).hexdigest()),
        num_parameters=sum(infos[digest].num_parameters for digest in scales),
        vocab_size=first.vocab_size,
        eos_token_ids=tuple(sorted(eos_token_ids)),
        parts=tuple(scales.items()),
    )


def _total_scales(parts: _Parts) -> dict[Digest, float]:
    """Add up each adapter's scales, in the order of the digests, and drop those that cancel.

    If all cancel, one adapter is kept at scale 0, so that there is still something to load.
    """
    digests = sorted({info.digest for info, _ in parts})
    scales = {}
    for digest in digests:
        total = math.fsum(scale for info, scale in parts if info.digest == digest)
        if total:
            scales[digest] = total
    return scales or {digests[0]: 0.0}


def _require_summable(parts: _Parts, used: Collection[Digest]) -> None:
    for index, (info, _) in enumerate(parts):
        reason = "a sum of its own" if info.parts else info.unsummable
        if reason and info.digest in used:
            raise RequestError(
                f"adapters[{index}] has {reason}, so it cannot be scaled or summed", "adapters"
            )
