"""`fedens report`."""

from argparse import Namespace

import fedens
from fedens.cli import options


def register(commands: options.Commands) -> None:
    parser = options.add_command(commands, "report", report)
    parser.add_argument("folder", metavar="DIR", help="a run's or a comparison's folder")
    parser.add_argument("--model", metavar="FILE.py:NAME", help="your own model's code")
    parser.add_argument("--trust-code", action="store_true", help="run the code kept in DIR")


def report(arguments: Namespace) -> None:
    """Write report.html, with its figures as PDF and PNG and its tables as CSV, Markdown, LaTeX."""
    print(fedens.report(arguments.folder, model=arguments.model, trust_code=arguments.trust_code))
