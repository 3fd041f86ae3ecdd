"""Several adapters on one request, as one adapter with an identity of its own."""

import hashlib
import math
from collections.abc import Sequence

from lora_serve.adapters import limits
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo, Digest


def weighted_sum(parts: Sequence[tuple[AdapterInfo, float]]) -> AdapterInfo:
    """The adapter whose update is the sum of `scale * update` over stored adapters, in whatever order."""
    if not 1 <= len(parts) <= limits.SUM_PARTS:
        raise RequestError(f"adapters must list 1 to {limits.SUM_PARTS} adapters", "adapters")
    if not all(abs(scale) <= limits.SUM_SCALE for _, scale in parts):  # NaN fails too
        raise RequestError(f"a scale must be a number within ±{limits.SUM_SCALE:g}", "adapters")
    infos = {info.digest: info for info, _ in parts}
    scales = {
        d: math.fsum(scale for info, scale in parts if info.digest == d) + 0.0
        for d in sorted(infos)
    }
    terms = tuple((digest, scale) for digest, scale in scales.items() if scale) or (
        (min(infos), 0.0),
    )
    if len(terms) == 1 and terms[0][1] == 1:
        return infos[terms[0][0]]
    used = {digest: infos[digest] for digest, _ in terms}
    for index, (info, _) in enumerate(parts):
        if info.digest in used and (
            reason := "a sum of its own" if info.parts else info.unsummable
        ):
            raise RequestError(
                f"adapters[{index}] has {reason}, so it cannot be scaled or summed", "adapters"
            )
    recipe = "sum" + "".join(f" {digest}*{scale.hex()}" for digest, scale in terms)
    return AdapterInfo(
        digest=Digest(hashlib.sha256(recipe.encode()).hexdigest()),
        num_parameters=sum(info.num_parameters for info in used.values()),
        vocab_size=next(iter(used.values())).vocab_size,
        eos_token_ids=tuple(
            sorted({token for d, scale in terms if scale for token in used[d].eos_token_ids})
        ),
        parts=terms,
    )
