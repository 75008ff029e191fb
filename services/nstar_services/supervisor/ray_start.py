"""Ray's command line, as `nstar node` runs it once the guards are in place."""

from contextlib import ExitStack, suppress
from unittest.mock import patch


def main() -> None:
    from ray.scripts.scripts import main as ray_command

    with ExitStack() as stack:
        # No option leaves out the server for `ray://`, which nstar cannot use. On a busy machine
        # it gives up waiting for the node, and its exit takes the whole head down.
        with suppress(AttributeError):
            stack.enter_context(patch("ray._private.node.Node.start_ray_client_server"))
        ray_command()


if __name__ == "__main__":
    main()
