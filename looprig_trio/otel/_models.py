"""The attributes that say which model is asked, where and how, and what that has cost."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from .. import Usage

_PROVIDERS = {"looprig_trio.models.openai": "openai", "looprig_trio.models.anthropic": "anthropic"}
_NUMBERS = {
    "max_tokens": ("gen_ai.request.max_tokens", int),
    "max_completion_tokens": ("gen_ai.request.max_tokens", int),
    "max_output_tokens": ("gen_ai.request.max_tokens", int),
    "temperature": ("gen_ai.request.temperature", float),
    "top_p": ("gen_ai.request.top_p", float),
    "top_k": ("gen_ai.request.top_k", float),
    "frequency_penalty": ("gen_ai.request.frequency_penalty", float),
    "presence_penalty": ("gen_ai.request.presence_penalty", float),
    "seed": ("gen_ai.request.seed", int),
    "n": ("gen_ai.request.choice.count", int),
}


def names_of(model: Any) -> dict[str, Any]:
    """The labels that name a model and its provider. A user's model can have the attributes `name` and `provider`."""
    name, provider = getattr(model, "name", None), getattr(model, "provider", None)
    provider = provider if isinstance(provider, str) else _adapter_of(model) or "custom"
    return {"gen_ai.provider.name": provider} | ({"gen_ai.request.model": name} if isinstance(name, str) else {})


def server_of(model: Any) -> dict[str, Any]:
    """The labels that say where one of our adapters sends its requests. The rest of a URL may hold a key."""
    with suppress(ValueError):
        if _adapter_of(model) and (url := urlsplit(model.server_url)).hostname:
            return {"server.address": url.hostname, "server.port": url.port or (443 if url.scheme == "https" else 80)}
    return {}


def settings_of(model: Any) -> dict[str, Any]:
    """What one of our adapters puts in each request."""
    if (adapter := _adapter_of(model)) is None:
        return {}
    settings: Mapping[str, Any] = model.request_settings
    found: dict[str, Any] = {"gen_ai.request.stream": True}
    for key, (name, kind) in _NUMBERS.items():
        if type(settings.get(key)) in (int, kind):
            found[name] = kind(settings[key])
    if adapter == "openai" and isinstance(tier := settings.get("service_tier"), str) and tier != "auto":
        found["openai.request.service_tier"] = tier
    return found


def counts_of(usage: Usage, prefix: str = "gen_ai.usage") -> dict[str, int]:
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read.input_tokens": usage.cached_tokens,
        "cache_creation.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.reasoning_tokens,
    }
    return {f"{prefix}.{name}": count for name, count in counts.items()} if usage.total_tokens else {}


def _adapter_of(model: Any) -> str | None:
    modules = (kind.__module__ for kind in type(inspect.unwrap(model)).__mro__)
    return next((_PROVIDERS[module] for module in modules if module in _PROVIDERS), None)
