"""`python -m runtime_manager`."""

import sys

from runtime_manager.cli import main

if __name__ == "__main__":
    sys.exit(main())
