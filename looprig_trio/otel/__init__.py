"""Traces and metrics, by OpenTelemetry's conventions for generative AI. Needs the `otel` extra.

It owns what is reported and under which names. It uses the public API alone, and of OpenTelemetry only the API:
the program chooses the SDK and the exporters.
"""

try:
    from ._instrument import OpenTelemetry
except ModuleNotFoundError as error:
    advice = "in a clone of looprig-trio, run pip install '.[otel]'"
    raise ModuleNotFoundError(f"{error.name!r} is missing: {advice}", name=error.name) from None

__all__ = ["OpenTelemetry"]
