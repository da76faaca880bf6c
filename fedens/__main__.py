import sys

from fedens.cli import main

sys.exit(main())
