"""A page's data, as its script reads it. tests/cli/test_timeline.py looks at pages in browsers."""

import json
import re
from types import SimpleNamespace

import attrs

import looprig_trio as lr
from looprig_trio import timeline


class Page:
    def __init__(self, html):
        self.data = json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', html)[1])
        self.bars = [SimpleNamespace(**bar) for bar in self.data["bars"]]
        self.said = [(entry["heading"], entry["text"]) for entry in self.data["transcript"]]

    def all(self, kind, label=None):
        return [bar for bar in self.bars if bar.kind == kind and label in (None, bar.label)]

    def one(self, kind, label=None):
        [bar] = self.all(kind, label)
        return bar

    def linked(self, bar, relation):
        return [self.bars[id] for name, id in bar.links if name == relation]


async def draw(store, id="s"):
    async with lr.connect(store) as client:
        return Page(await timeline.render(client, id))


@attrs.frozen
class Copy:
    """A source with events of the test's choosing."""

    events: list
    holder: str | None = None

    async def status(self, id):
        facts = {"unfinished": True, "gates": (), "usage": lr.Usage(), "updated_at": 0, "holder": self.holder}
        return lr.SessionStatus(id=id, state=lr.SessionState.RUNNING, last_seq=len(self.events), **facts)

    async def read_events(self, id, after=0, limit=1000):
        return [attrs.evolve(each, seq=seq) for seq, each in enumerate(self.events, 1)][after : after + limit]

    async def draw(self):
        return Page(await timeline.render(self, "s"))


async def events_of(store):
    async with lr.connect(store) as client:
        return await client.read_events("s", limit=10**6)
