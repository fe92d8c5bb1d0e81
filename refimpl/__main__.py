"""`python -m refimpl` is the `refimpl` command."""

from refimpl.cli.main import main

main(prog_name="refimpl")
