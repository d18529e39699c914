"""The `hvdtape` command. Nothing here imports TensorFlow until a subcommand needs it."""

import argparse
from collections.abc import Sequence

from hvdtape._cli import bench, doctor, install_horovod


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hvdtape", description="Data-parallel training for TensorFlow and Keras 3."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"install-horovod": install_horovod, "doctor": doctor, "bench": bench}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    return int(arguments.run(arguments))
