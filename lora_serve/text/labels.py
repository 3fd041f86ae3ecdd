"""From a classifier's logits to its probabilities and its label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lora_serve.identity import Classifier


class Verdict(NamedTuple):
    """What a classifier says of one input."""

    label: str | None
    """The name of the likeliest label, if the labels have names."""
    probs: list[float]
    """A number for each label: a probability, or without an activation a logit."""


def judge(classifier: Classifier, logits: Sequence[float], *, use_activation: bool) -> Verdict:
    """Name the label with the largest logit, and apply the classifier's activation."""
    values = np.array(logits, np.float64)
    label = classifier.labels[values.argmax()] if classifier.labels else None
    if use_activation and classifier.activation == "softmax":
        values = np.exp(values - np.logaddexp.reduce(values))
    elif use_activation and classifier.activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    return Verdict(label, values.tolist())
