"""Fair shares, by the virtual token counter of Sheng et al. (https://arxiv.org/abs/2401.00588).

A *share* is a tenant, or a model on a server without tenants. Its counter is the cost of the tokens
that it has been served, over its weight. The share with the lowest counter goes next.
"""

from lora_serve.engine.sched.fair_share.policy import FairSharePolicy

__all__ = ["FairSharePolicy"]
