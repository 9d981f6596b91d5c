"""Reading back what ``--trace`` and ``--report`` write."""

import json
from collections import defaultdict, namedtuple
from html.parser import HTMLParser
from pathlib import Path

Trace = namedtuple("Trace", "tracks counters")


def read_trace(path):
    """Each track's slices, and each counter's (microseconds, value) pairs, by name."""
    names, trace = {}, Trace({}, defaultdict(list))
    for event in json.loads(Path(path).read_bytes())["traceEvents"]:
        if event["ph"] == "X":
            trace.tracks[names[event["tid"]]].append(event)
        elif event["ph"] == "C":
            trace.counters[event["name"]].append((event["ts"], *event["args"].values()))
        elif event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
            trace.tracks[event["args"]["name"]] = []
    return trace


class Page(HTMLParser):
    """Its ``elements``, its ``texts``, and by id its ``tables``: rows of cells of texts."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self.tables, self._cell = [], [], {}, []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = []
            self._rows[-1].append(self._cell)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._cell = []

    def handle_data(self, text):
        if text := text.strip():
            self.texts.append(text)
            self._cell.append(text)
