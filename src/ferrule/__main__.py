"""`python -m ferrule` is the `ferrule` command."""

import sys

from ferrule.cli import main

sys.exit(main())
