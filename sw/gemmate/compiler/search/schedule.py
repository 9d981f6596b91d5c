"""List scheduling: each stage takes its operations earliest need first, once they are ready."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import cache

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import QUEUES, Stage

from .actions import QUEUE_OF, Action, channel_of
from .estimate import latency_cycles, line_cycles, words_of
from .operations import Operation
from .prune import Candidate

_LOAD_QUEUES = Stage.LOAD, Stage.WEIGHTS
_AHEAD_WORDS = QUEUE_WORDS // 2
"""Of loads that come before their need. A full queue would stop fetch, and starve the others."""
_EPSILON = 1e-9


def schedule_cycles(config: Config, candidate: Candidate, graph: Sequence[Operation]) -> float:
    """How long a layer takes alone. Transfers that run together share their port and the DRAM."""
    latencies = {action: latency_cycles(config, action) for action in Action}
    # A write waits for its response after it has moved, and anything else waits before.
    tails = {a: latencies[a] * (QUEUE_OF[a] is Stage.STORE) for a in Action}
    leads = {action: latencies[action] - tails[action] for action in Action}
    speeds_of = cache(lambda running: _speeds(config, candidate, running))
    waiting: list[deque[int]] = [deque() for _ in QUEUES]
    for index, operation in enumerate(graph):
        waiting[QUEUE_OF[operation.action]].append(index)
    ends = [math.inf] * len(graph)
    running: list[Action | None] = [None] * len(QUEUES)
    left = [0.0] * len(QUEUES)
    now = 0.0
    while any(waiting):
        wake = math.inf
        for queue, indices in enumerate(waiting):
            if indices and running[queue] is None:
                action, _, share, _, after, *_ = graph[indices[0]]
                ready = max([ends[index] for index in after], default=0) + leads[action]
                if ready <= now + _EPSILON:
                    running[queue], left[queue] = action, share
                else:
                    wake = min(wake, ready)
        speeds = speeds_of(tuple(running))
        cycles = min([wake - now, *[left[queue] / speed for queue, speed in speeds]])
        now += cycles
        for queue, speed in speeds:
            left[queue] -= speed * cycles
            if left[queue] < _EPSILON:
                index = waiting[queue].popleft()
                ends[index], running[queue] = now + tails[graph[index].action], None
    return max(ends)


def _speeds(
    config: Config, candidate: Candidate, running: tuple[Action | None, ...]
) -> list[tuple[int, float]]:
    """Tiles a cycle for each queue that runs. What one cannot use of the DRAM goes to the rest."""
    costs = {Stage(q): candidate.costs[a] for q, a in enumerate(running) if a is not None}
    if Action.COPY in running and Action.LOAD_INPUT in running:
        del costs[Stage.LOAD]  # The input buffer has one write port, and a copy goes first.
    channels = {q: channel_of(q, config.memory_ports) for q, cost in costs.items() if cost.lines}
    users = Counter(channels.values())
    speeds = {
        q: 1 / (cost.cycles * (users[channels[q]] if q in channels else 1))
        for q, cost in costs.items()
    }
    spare = 1 / (line_cycles(config) * (1 + candidate.code_share))
    for rank, queue in enumerate(sorted(channels, key=lambda q: speeds[q] * costs[q].lines)):
        lines = min(speeds[queue] * costs[queue].lines, spare / (len(channels) - rank))
        speeds[queue], spare = lines / costs[queue].lines, spare - lines
    return list(speeds.items())


def stream_order(
    config: Config, candidate: Candidate, graph: Sequence[Operation]
) -> Iterator[Operation]:
    """The order in which fetch must meet them, for each load to start as soon as it is ready."""
    words = {a: c.instructions * words_of(config, a) + 1 for a, c in candidate.costs.items()}
    loads = {
        queue: deque(i for i, operation in enumerate(graph) if QUEUE_OF[operation.action] is queue)
        for queue in _LOAD_QUEUES
    }
    ahead = dict.fromkeys(_LOAD_QUEUES, 0.0)
    for index, operation in enumerate(graph):
        queue = QUEUE_OF[operation.action]
        if queue is Stage.COMPUTE:
            for early, pending in loads.items():
                while pending and max(graph[pending[0]].after, default=-1) < index:
                    size = words[graph[pending[0]].action]
                    if ahead[early] + size > _AHEAD_WORDS:
                        break
                    ahead[early] += size
                    yield graph[pending.popleft()]
        elif queue in loads:
            if not loads[queue] or loads[queue][0] != index:
                ahead[queue] -= words[operation.action]
                continue
            loads[queue].popleft()
        yield operation
