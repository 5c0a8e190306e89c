"""Short for `compare.py dpo`."""

import sys

from compare import main

if __name__ == "__main__":
    main(["dpo", *sys.argv[1:]])
