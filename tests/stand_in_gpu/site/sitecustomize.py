"""Python imports this when it starts, so a launcher's ranks get the stand-in GPU too."""

from tests.stand_in_gpu import libraries

libraries.install()
