"""`python -m bigbird_ckpt` is `bigbird-ckpt`."""

import sys

from bigbird_ckpt.cli import main

if __name__ == "__main__":
    sys.exit(main())
