"""Ways to spoil JSON and bytes. For a long run: `LOOPRIG_FUZZ_EXAMPLES=20000 pytest tests/load -k fuzz --timeout=0`."""

import json
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    max_examples=int(os.environ.get("LOOPRIG_FUZZ_EXAMPLES", "100")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)

# What `json.dumps` cannot write. Parsers, printers and writers each give up at a depth of their own.
_VERBATIM = {
    "<long number>": "9" * 5000,
    "<huge>": "1e999",
    **{f"<depth {n}>": '{"a":' * n + "1" + "}" * n for n in (300, 900, 1400, 9000, 100_000)},
}
odd_values = st.sampled_from(
    [
        *(None, True, False, 0, 1, -1, 2**70, 1.5, float("nan")),
        *("", " ", "x", "error", "{", "}", "{}", "\0", "\ud83d"),
        *([], [None], [[]], [{}], ["x", "y"], {}, {"type": []}, {"\udc00": 1}),
        *_VERBATIM,
    ]
)


def dumps(value):
    text = json.dumps(value)
    for name, verbatim in _VERBATIM.items():
        text = text.replace(f'"{name}"', verbatim)
    return text.encode()


def places(value):
    """Each (container, key) inside a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def fields_in(values):
    """A strategy for the names and plain values that these use, so that a spoilt one stays plausible."""
    found = [(key, inside[key]) for inside, key in places(values) if isinstance(key, str)]
    return st.sampled_from(list(dict.fromkeys(pair for pair in found if not isinstance(pair[1], dict | list))))


@st.composite
def spoilt_json(draw, value, fields):
    """A copy of an object, in which something is removed, replaced or added."""
    value = json.loads(json.dumps(value))
    inside, key = draw(st.sampled_from(list(places(value)) or [(value, "x")]))
    how, (name, plausible) = draw(st.sampled_from(["odd", "plausible", "remove", "add"])), draw(fields)
    if how == "remove" and inside:
        del inside[key]
    elif how == "add" and isinstance(inside, dict):
        inside[name] = draw(st.just(plausible) | odd_values)
    else:
        inside[key] = plausible if how == "plausible" else draw(odd_values)
    return value


@st.composite
def spoilt_bytes(draw, data):
    """Never the same bytes: a bit is flipped, the end is lost, or a stretch is replaced."""
    at = draw(st.integers(0, len(data) - 1))
    flipped = data[:at] + bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 :]
    spliced = data[:at] + draw(st.binary(max_size=8) | odd_values.map(dumps)) + data[at + draw(st.integers(0, 40)) :]
    return draw(st.sampled_from([each for each in (flipped, data[:at], spliced) if each != data]))
