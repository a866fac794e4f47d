"""`python -m gpupool`."""

import sys

from gpupool.diagnostics.cli import main

if __name__ == "__main__":
    sys.exit(main())
