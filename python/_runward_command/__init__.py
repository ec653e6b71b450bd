"""The entry point of the `runward` command. It is outside the package so that it runs first."""

import gc


def main() -> None:
    # Imports leave next to no garbage, and the search for it takes a tenth of a short command's
    # time. `runward.cli` turns the collector on again once it has imported the subcommand.
    gc.disable()
    from runward import cli

    cli.main()
