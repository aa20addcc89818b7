"""The entry point. Importing the rest takes half a second, in which a Ctrl-C must not print a traceback."""

import sys


def main() -> int:
    try:
        from fuzzcrash.cli import parser

        return parser.main()
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
