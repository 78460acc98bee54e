"""accelerate launch train/sweep.py recipe=NAME key=value,value ..."""

import sys

from draftsmith.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
