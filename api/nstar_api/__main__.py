"""`python -m nstar_api`: the API alone, as the supervisor starts it."""

import argparse
import sys

from nstar.errors import NstarError
from nstar.settings import load_settings
from nstar_api.server import serve


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nstar_api")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    try:
        serve(load_settings(), host=given.host, port=given.port)
    except NstarError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
