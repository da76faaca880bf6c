"""The server's entry point: `fedens serve`. See fedens/runtime/flower/deployment/superlink.py."""

import sys

from fedens.cli import main

sys.exit(main(["serve", *sys.argv[1:]]))
