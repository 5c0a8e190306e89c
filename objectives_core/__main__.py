"""For launchers that take a module, as in `torchrun -m objectives_core`."""

from objectives_core.cli.main import main

main()
