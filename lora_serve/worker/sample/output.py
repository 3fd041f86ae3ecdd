"""The one tensor in which a step's results go back to the host.

It is float64, which holds any token id. Each row of logits has a row of samples:

    token id | its log-probability | the k likeliest token ids | their log-probabilities

If nobody asked for log-probabilities, only the first column is there. Any drafts follow the rows.
"""

import torch
from torch import Tensor

from lora_serve.engine.plan import StepPlan, StepResult

TOKEN_COLUMN = 0
_LOGPROB_COLUMN = 1
_FIRST_TOP_COLUMN = 2


def max_num_logprobs(plan: StepPlan) -> int:
    """Return the step's k, or -1 if nobody asked for log-probabilities."""
    return int(plan.sampling["num_logprobs"].max())


def num_sample_columns(num_logprobs: int) -> int:
    return 1 if num_logprobs < 0 else _FIRST_TOP_COLUMN + 2 * num_logprobs


def append_drafts(samples: Tensor, draft_token_ids: Tensor) -> Tensor:
    return torch.cat([samples.flatten(), draft_token_ids.flatten()])


def read_result(plan: StepPlan, output: Tensor | None) -> StepResult:
    """Make the step's one transfer to the host, and unpack it."""
    if output is None:
        return StepResult([], [], [], [], [])
    values = output.cpu().numpy().ravel()
    num_logprobs = max_num_logprobs(plan)
    num_rows = len(plan.logits_indices)
    samples_end = num_rows * num_sample_columns(num_logprobs)
    samples = values[:samples_end].reshape(num_rows, -1)
    token_ids = samples[:, TOKEN_COLUMN].astype(int).tolist()

    draft_token_ids = []
    if plan.drafters:
        padded = values[samples_end:].astype(int).reshape(len(plan.drafters), -1)
        draft_token_ids = [[token for token in row if token >= 0] for row in padded.tolist()]
    if num_logprobs < 0:
        return StepResult(token_ids, [], [], [], draft_token_ids)

    top = samples[:, _FIRST_TOP_COLUMN:]
    return StepResult(
        token_ids=token_ids,
        logprobs=samples[:, _LOGPROB_COLUMN].tolist(),
        top_token_ids=top[:, :num_logprobs].astype(int).tolist(),
        top_logprobs=top[:, num_logprobs:].tolist(),
        draft_token_ids=draft_token_ids,
    )
