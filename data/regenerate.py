"""python data/regenerate.py --out FILE recipe=NAME key=value ..."""

import sys

from draftsmith.cli import main

if __name__ == "__main__":
    main(["regenerate", *sys.argv[1:]])
