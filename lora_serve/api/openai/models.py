"""GET /v1/models."""

import time
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fastapi import Response

from lora_serve.adapters.names import unknown_model
from lora_serve.adapters.training_base import ServedBase, describe_mismatch
from lora_serve.adapters.versions import Binding, Target, find_version, split_version
from lora_serve.api.context import Context
from lora_serve.api.http.auth import Caller
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.identity import AdapterInfo, AdapterName
from lora_serve.serving.model_names import is_visible, may_use
from lora_serve.serving.offload import MAX_INLINE_ITEMS, off_loop_if
from lora_serve.serving.tenants.tenant import Tenant

_Bindings = Mapping[AdapterName, Binding]
_FIELDS_PER_CARD = 16
_WORST_LAST = ("ready", "unread", "stale", "refused")


class _Status(NamedTuple):
    """What a request for a name would get."""

    adapter: AdapterInfo | None
    state: Literal["unread", "ready", "stale", "refused"]
    reason: str | None = None


def add_routes(routes: Routes, context: Context) -> None:
    base_name = context.config.base_name
    started_at = int(time.time())
    served_base = ServedBase(
        context.config.model, context.service.limits.checkpoint_scheme, context.config.quantization
    )

    def card(name: str, status: _Status, binding: Binding, tenant: Tenant) -> dict[str, Any]:
        adapter = status.adapter
        versions = [{"digest": old.info.digest, "created": old.created} for old in binding.versions]
        fields = {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "lora-serve",
            "parent": None if name == base_name else base_name,
            "max_model_len": context.service.limits.max_model_len,
            "digest": adapter.digest if adapter else None,
            "state": status.state,
            "reason": status.reason,
            "versions": versions,
            "previous": previous_of(binding, tenant),
        }
        if binding.targets:
            fields["targets"] = [
                {"model": target.model or base_name, "weight": target.weight}
                for target in binding.targets
            ]
        if adapter and (classifier := adapter.classifier):
            fields["num_classes"] = classifier.num_labels
            fields["labels"] = classifier.labels or None
        if adapter and (mismatch := describe_mismatch(adapter.trained_on, served_base)):
            fields["warning"] = mismatch
        return fields

    def previous_of(binding: Binding, tenant: Tenant) -> str | None:
        previous = binding.previous
        if previous == "":
            return base_name
        return previous if previous and may_use(tenant, previous) else None

    def base_card(tenant: Tenant) -> dict[str, Any]:
        return card(base_name, _Status(None, "ready"), Binding(), tenant)

    @routes.get("/v1/models")
    async def list_models(tenant: Caller) -> Response:
        """List the base model, then every adapter and route."""
        bindings = context.service.bindings()

        def respond() -> Response:
            cards = [base_card(tenant)]
            for name in sorted(bindings):
                binding = bindings[name]
                if is_visible(name, binding, tenant):
                    cards.append(card(name, _status(binding, bindings), binding, tenant))
            return json_response({"object": "list", "data": cards})

        return await off_loop_if(len(bindings) * _FIELDS_PER_CARD > MAX_INLINE_ITEMS, respond)

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, tenant: Caller) -> Response:
        """Give one entry of the list, or one version as NAME@DIGEST. Nothing is read or fetched."""
        if name == base_name:
            return json_response(base_card(tenant))
        bindings = context.service.bindings()
        binding = bindings.get(AdapterName(name))
        if binding and is_visible(name, binding, tenant):
            return json_response(card(name, _status(binding, bindings), binding, tenant))

        versioned = split_version(name)
        if binding is None and versioned.name in bindings and may_use(tenant, name):
            versions = bindings[versioned.name].versions
            if info := find_version((version.info for version in versions), versioned):
                status = _Status(info, "ready")
                return json_response(card(name, status, Binding(versions=versions), tenant))
        raise unknown_model(name, "model")


def _status(binding: Binding, bindings: _Bindings) -> _Status:
    """Describe a name. A route is as well off as its worst target."""
    own = _own_status(binding)
    if not binding.targets:
        return own
    statuses = [_target_status(target, bindings) for target in binding.targets if target.weight]
    worst = max(statuses, key=lambda status: _WORST_LAST.index(status.state))
    return worst if len(binding.targets) == 1 else worst._replace(adapter=own.adapter)


def _own_status(binding: Binding) -> _Status:
    """Describe a name's active version, whatever its route."""
    if binding.active:
        state: Literal["stale", "ready"] = "stale" if binding.problem else "ready"
        return _Status(binding.active, state, binding.problem)
    if binding.problem:
        return _Status(None, "refused", binding.problem)
    if binding.has_source:
        return _Status(None, "unread")
    return _Status(None, "unread", "no version is active; ask for one as NAME@DIGEST")


def _target_status(target: Target, bindings: _Bindings) -> _Status:
    if target.name is None:
        return _Status(None, "ready")
    if target.version:
        return _Status(target.version, "ready")
    binding = bindings.get(target.name)
    if binding is None or not binding.has_source:
        return _Status(None, "refused", f"its target {target.name!r} is gone")
    return _own_status(binding)
