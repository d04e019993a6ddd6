"""`python -m fastem precompile`."""

import argparse

from fastem.deployment import MODELS, precompile


def main() -> None:
    parser = argparse.ArgumentParser("python -m fastem")
    commands = parser.add_subparsers(required=True, dest="command")
    command = commands.add_parser("precompile", help="fill the cache of compiled code")
    command.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    try:
        print(precompile(*parser.parse_args().models))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
