"""`fedens audit`."""

from argparse import Namespace
from typing import Any

import fedens
from fedens.cli import options


def register(commands: options.Commands) -> None:
    parser = options.add_command(commands, "audit", audit)
    options.add_experiment(parser)
    parser.add_argument("--target", metavar="NAME", help="the client (default: the first)")
    parser.add_argument("--rows", type=int, default=1, help="how many of its rows it trains on")
    parser.add_argument("--iterations", type=int, default=200, help="of the attack")
    options.add_json(parser)


def audit(arguments: Namespace) -> None:
    """Try to rebuild a simulated client's rows from its update, with and without privacy."""
    attack = {name: getattr(arguments, name) for name in ("target", "rows", "iterations")}
    settings = options.settings_of(arguments)
    options.emit(
        arguments,
        lambda: fedens.audit(arguments.file, **attack, settings=settings).summary(),
        _show,
    )


def _show(found: dict[str, Any]) -> None:
    print(
        f"Client {found['client']!r}. Rows: {found['rows']}, local steps: {found['steps']}, "
        f"clip: {found['clip']:g}, noise: {found['noise']:.3g}.\n"
    )
    print(f"{'guess from':20}{'MSE':>10}{'PSNR, dB':>10}")
    for name, errors in found["attacks"].items():
        psnr = "exact" if errors["psnr"] is None else f"{errors['psnr']:.1f}"
        print(f"{name:20}{errors['mse']:10.2g}{psnr:>10}")
    print("\nAn error below the mean's shows a leak. A failed attack does not prove privacy.")
