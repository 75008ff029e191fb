"""The warm parent: it imports what workers need once, and forks each of them in milliseconds.

It never runs a user's code and never initialises CUDA, so every worker starts clean. It is not
multiprocessing's fork server because that one runs the caller's script again in each child, and
cannot import more once it has started.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from nstar_services.executors.processes import WorkerImportError, WorkerLostError

_FORK = multiprocessing.get_context("fork")


def main(control: socket.socket) -> None:
    """Fork a worker for each pair of sockets that arrives, until the sender has gone.

    A third descriptor is to be the worker's stdout and stderr.
    """
    gc.disable()  # nearly all that this process allocates is modules, and lasts
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        requests, lifeline = Connection(descriptors[0]), Connection(descriptors[1])
        with requests, lifeline, suppress(EOFError, ConnectionError):
            modules = lifeline.recv()
            try:
                for module in modules:
                    import_module(module)
            except Exception as error:
                lifeline.send(WorkerImportError(f"{type(error).__name__}: {error}"))
            else:
                gc.freeze()  # or a worker's first collection copies every page
                output = descriptors[2:]
                _FORK.Process(target=_keep, args=(control, requests, lifeline, output)).start()
        for descriptor in descriptors[2:]:
            os.close(descriptor)


def _keep(
    control: socket.socket, requests: Connection, lifeline: Connection, output: list[int]
) -> None:
    """End the worker's process group when its lifeline is cut, as it is by its owner's death.

    The worker cannot see to that itself: it may be stopped, or deep in compiled code.
    """
    control.close()
    os.setsid()
    for descriptor in output:
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    worker = _FORK.Process(target=_work, args=(requests, lifeline))
    worker.start()
    group = worker.pid or 0
    with suppress(OSError):
        os.setpgid(group, group)  # as the worker does, in case it has yet to
    requests.close()
    lifeline.poll(None)
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    worker.join()
    code = worker.exitcode or 0
    ending = f"exited with code {code}" if code >= 0 else f"got signal {-code}"
    with suppress(OSError):
        lifeline.send(WorkerLostError(f"process {group} {ending}"))


def _work(requests: Connection, lifeline: Connection) -> None:
    os.setpgid(0, 0)
    lifeline.close()
    os.register_at_fork(after_in_child=requests.close)  # or a child would hide this one's death
    faulthandler.enable()
    gc.enable()
    from nstar_services.executors.worker import answer  # preloaded, where a failure is reported

    with suppress(EOFError, ConnectionError):
        environment, folder, paths = requests.recv()
        os.environ.clear()
        os.environ.update(environment)
        with suppress(OSError):
            os.chdir(folder)
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        while True:
            requests.send_bytes(answer(requests.recv_bytes()))


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # without waiting for the workers, which their lifelines end
