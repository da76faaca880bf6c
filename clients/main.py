"""A site's entry point: `fedens node`. See fedens/runtime/flower/deployment/supernode.py."""

import sys

from fedens.cli import main

sys.exit(main(["node", *sys.argv[1:]]))
