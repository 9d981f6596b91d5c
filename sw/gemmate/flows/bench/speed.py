"""How many cycles the ``verilator`` device simulates a second."""

from __future__ import annotations

import statistics
import time
from typing import Any

from gemmate.api.device import open_device
from gemmate.devices.backend import Progress
from gemmate_hw.spec.config import Config, config_to_dict

from .jobs import check_exact, network_job
from .networks import convolution
from .steps import steps

SIDE = 56
_RUNS = 5


def measure(config: Config, progress: Progress) -> dict[str, Any]:
    """Cycles over the time that the whole of ``device.run`` takes.

    The layer keeps any array busy about as long. On 16x16, it is ResNet-18's CNV2.
    """
    graph = convolution(SIDE, 4 * config.block_in, 4 * config.block_out, 3, 1)
    job, seconds, cpu_seconds = network_job("speed", graph, config), [], []
    with open_device("verilator", config) as device:
        for _ in steps(range(_RUNS), progress):
            start, cpu_start = time.perf_counter(), time.thread_time()
            result = device.run(job.program, job.inputs)
            seconds.append(time.perf_counter() - start)
            cpu_seconds.append(time.thread_time() - cpu_start)
            check_exact(job, result, device)
    assert result.cycles is not None
    return {
        "config": config_to_dict(config),
        "runs": _RUNS,
        "cycles": result.cycles,
        "cycles_per_second": round(result.cycles / statistics.median(seconds)),
        "cycles_per_cpu_second": round(result.cycles / statistics.median(cpu_seconds)),
    }
