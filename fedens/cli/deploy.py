"""`fedens register`, `fedens serve` and `fedens node`: the processes of a deployment."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fedens
from fedens.cli import options
from fedens.cli.train import show_result


def register(commands: options.Commands) -> None:
    _add_server(options.add_command(commands, "register", register_sites))

    parser = options.add_command(commands, "serve", serve)
    _add_server(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the run folder")

    parser = options.add_command(commands, "node", node)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a site's folder")
    parser.add_argument("--proxy", metavar="HOST:PORT", required=True, help="the server's proxy")
    parser.add_argument("--port", type=int, default=9094, help="the node's own port, on loopback")


def register_sites(arguments: Namespace) -> None:
    """Admit the sites in a server folder's nodes.toml to the SuperLink, and revoke all others."""
    from fedens.runtime.flower.deployment import superlink

    superlink.register(arguments.folder, arguments.superlink)


def serve(arguments: Namespace) -> None:
    """Train across real sites, or continue the run in --out."""
    finished = fedens.serve(arguments.folder, out=arguments.out, superlink=arguments.superlink)
    show_result(finished.summary | {"folder": finished.folder})


def node(arguments: Namespace) -> None:
    """Take part in a deployment as one site, until stopped."""
    from fedens.runtime.flower.deployment.supernode import run_node

    run_node(arguments.folder.absolute(), arguments.proxy, arguments.port)


def _add_server(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the server's folder")
    parser.add_argument("--superlink", metavar="HOST:PORT", default="127.0.0.1:8000")
