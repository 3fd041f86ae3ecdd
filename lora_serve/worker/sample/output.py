"""The one tensor in which a step's results go back to the host.

It is float64, which holds any token id. Each row of logits has a row of samples:

    token id | its log-probability | the k likeliest token ids | their log-probabilities

If nobody asked for log-probabilities, only the first column is there. Any drafts follow the rows.
Last come the classifiers' logits, with as many for each as the one with the most labels has.
"""

import numpy as np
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


def max_num_labels(plan: StepPlan) -> int:
    return max(row.num_labels for row in plan.classified_rows)


def append(output: Tensor, values: Tensor) -> Tensor:
    """Put drafts, or the classifiers' logits, after the rest."""
    return torch.cat([output.flatten(), values.flatten()])


def read_result(plan: StepPlan, output: Tensor | None) -> StepResult:
    """Make the step's one transfer to the host, and unpack it."""
    if output is None:
        return StepResult([], [], [], [], [])
    values = output.cpu().numpy().ravel()
    if not plan.classified_rows:
        return _read_tokens(plan, values)
    width = max_num_labels(plan)
    values, padded = np.split(values, [-width * len(plan.classified_rows)])
    label_logits = {
        row.logits_row: logits[: row.num_labels].tolist()
        for row, logits in zip(plan.classified_rows, padded.reshape(-1, width), strict=True)
    }
    return _read_tokens(plan, values)._replace(label_logits=label_logits)


def _read_tokens(plan: StepPlan, values: np.ndarray) -> StepResult:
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
