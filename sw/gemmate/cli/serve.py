"""``gemmate serve``."""

from __future__ import annotations

import logging
import os
from argparse import ArgumentTypeError
from pathlib import Path

import click

from gemmate.program.program import MODES
from gemmate.serving.http.limits import TOKEN_VARIABLE, Limits
from gemmate_hw.spec.config import Config

from .options import FILE
from .text import print_line

_DEFAULTS = Limits()
_MIB = click.IntRange(1, 1 << 20)
_DAY_MS = 86_400_000


@click.command("serve", context_settings={"show_default": True})
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--device",
    "devices",
    metavar="NAME",
    multiple=True,
    default=["verilator"],
    help="A worker: verilator, golden, emulated, pynq, or an agent's URL. Repeat it for more.",
)
@click.option(
    "--config",
    metavar="PRESET|FILE",
    help="The accelerator. Default: what most of the programs were built for.",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    help="Where to listen; 0.0.0.0 is every address. Any but loopback needs a token.",
)
@click.option(
    "--port", metavar="P", type=click.IntRange(0, 65535), default=8000, help="0 picks one."
)
@click.option(
    "--token", help=f"What clients must give. Default: ${TOKEN_VARIABLE}, which `ps` does not show."
)
@click.option(
    "--device-mib",
    metavar="N",
    type=_MIB,
    help="Each worker's memory for models. Default: what its device offers.",
)
@click.option("--bitstream", metavar="FILE.bit", type=FILE, help="What to load, for pynq.")
@click.option(
    "--qos", metavar="N[,N...]", help="The memory ports' AxQOS, for verilator and pynq. Default: 0."
)
@click.option(
    "--mode",
    type=click.Choice(MODES),
    help="Whether a device's cores work as one worker, or as one each. "
    "Default: apart if every program in DIR takes one core, unless --exclusive.",
)
@click.option("--exclusive", is_flag=True, help="Never load a model while an inference runs.")
@click.option(
    "--timeout-ms",
    metavar="N",
    type=click.IntRange(1, _DAY_MS),
    help="For a request that gives no timeout. Default: none.",
)
@click.option(
    "--queue",
    metavar="N",
    type=click.IntRange(1, 1 << 16),
    default=_DEFAULTS.queue,
    help="The most admitted requests with no answer yet. Priorities have an eighth more.",
)
@click.option(
    "--limit-mib",
    metavar="N",
    type=_MIB,
    default=_DEFAULTS.body_bytes >> 20,
    help="The largest body, also once it is inflated.",
)
@click.option(
    "--total-mib",
    metavar="N",
    type=_MIB,
    default=_DEFAULTS.total_bytes >> 20,
    help="What all requests in hand may hold.",
)
def command(
    folder: Path,
    devices: tuple[str, ...],
    config: str | None,
    host: str,
    port: int,
    token: str | None,
    device_mib: int | None,
    bitstream: Path | None,
    qos: str | None,
    mode: str | None,
    exclusive: bool,
    timeout_ms: int | None,
    queue: int,
    limit_mib: int,
    total_mib: int,
) -> None:
    """Serve every .gmx in DIR over HTTP, by the Open Inference Protocol."""
    from gemmate.devices.remote.wire import token_or_default
    from gemmate.serving.http.server import Settings, serve

    from .hosting import parse_qos, warn_if_short

    try:
        levels = None if qos is None else parse_qos(qos)
    except ArgumentTypeError as error:
        raise click.UsageError(f"--qos: {error}") from None
    # Never the agents' token, which is the default for None.
    token = token_or_default(os.environ.get(TOKEN_VARIABLE, "") if token is None else token)
    warn_if_short(token)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("gemmate").setLevel(logging.INFO)
    settings = Settings(
        folder=folder,
        devices=devices,
        config=None if config is None else Config.load(config),
        capacity_bytes=device_mib and device_mib << 20,
        bitstream=bitstream,
        qos=levels,
        exclusive=exclusive,
        mode=mode,
        host=host,
        port=port,
        token=token,
        limits=Limits(
            queue=queue,
            body_bytes=limit_mib << 20,
            total_bytes=total_mib << 20,
            timeout_s=timeout_ms / 1e3 if timeout_ms else None,
        ),
    )
    serve(settings, _announce)


def _announce(models: int, url: str) -> None:
    print_line(f"Serving {models:,} model{'' if models == 1 else 's'} at {url}")
