"""Good jobs that random programs seldom are: empty, or long enough to fill each queue."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmate.program.tokens import with_tokens
from gemmate_hw.spec.encoding import QUEUE_WORDS, encoding_of
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import Wait

from .bench import Hardware
from .errand import errand
from .jobs import place, tasks_of
from .weather import Weather


def empty_jobs(hardware: Hardware) -> None:
    """With no instruction, or one token alone, a job still makes its closing write."""
    stream, rng = errand(hardware.config), np.random.default_rng(0)
    with hardware.bench(Weather(1)) as bench:
        for instructions in [[], [Wait(queue=QUEUES[0], other=QUEUES[1], count=0)]] * 3:
            bench.run_exactly(place(replace(stream, instructions=instructions), rng))


def full_queues(hardware: Hardware) -> None:
    """Each queue in turn gets twice what it holds, behind a token that waits for a long task."""
    config, rng = hardware.config, np.random.default_rng(0)
    tasks = [task for task in errand(config).instructions if not isinstance(task, Wait)]
    last = {task.queue: task for task in tasks}
    for number, queue in enumerate(QUEUES):
        other = QUEUES[number ^ 1]
        count = 2 * QUEUE_WORDS // encoding_of(config).format_of(last[queue].opcode).words
        slow = replace(last[other], counts=(60, 10, *last[other].counts[2:]))
        stream = with_tokens(config, [*tasks, slow, *[last[queue]] * count])
        earlier = tasks_of(other, tasks, slow.core) + 1
        token = Wait(queue=queue, other=other, count=earlier, core=slow.core)
        stream.insert(stream.index(slow) + 1, token)
        with hardware.bench(Weather(10 * number + number % 2)) as bench:
            report = bench.run_exactly(place(replace(errand(config), instructions=stream), rng))
        assert report.counters["fetch_stall_cycles"], f"the {queue.name.lower()} queue never filled"
