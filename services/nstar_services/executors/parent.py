"""The warm parent: it imports what workers need once, and forks each of them in milliseconds.

It never runs a user's code and never initialises CUDA, so every worker starts clean. It is not
multiprocessing's fork server because that one runs the caller's script again in each child, and
cannot import more once it has started.
"""

import gc
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection

from nstar.plugins.stacks import ending, write_stacks_to
from nstar_services.executors.family import Family, adopt_orphans, end_descendants
from nstar_services.executors.processes import WorkerImportError, WorkerLostError

_FORK = multiprocessing.get_context("fork")


def main(control: socket.socket) -> None:
    """Fork a worker for each pair of sockets that arrives, until the sender has gone.

    A third descriptor takes the worker's stacks, and a fourth is to be its stdout and stderr.
    """
    # A caller's choice of these outlives `exec`, and would lose workers' endings and stacks.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    gc.disable()  # nearly all that this process allocates is modules, and lasts
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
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
                ends = requests, lifeline, *descriptors[2:]
                _FORK.Process(target=_keep, args=(control, *ends)).start()
        for descriptor in descriptors[2:]:
            os.close(descriptor)


def _keep(
    control: socket.socket, requests: Connection, lifeline: Connection, stacks: int, *output: int
) -> None:
    """End the worker and all that it started when its lifeline is cut, as by its owner's death.

    The worker cannot see to that itself: it may be stopped, or deep in compiled code.
    """
    control.close()
    os.setsid()
    adopt_orphans()
    for descriptor in output:
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    worker = _FORK.Process(target=_work, args=(requests, lifeline, stacks))
    worker.start()
    group = worker.pid or 0
    with suppress(OSError):
        os.setpgid(group, group)  # as the worker does, in case it has yet to
    requests.close()
    with suppress(OSError):
        lifeline.send(Family(keeper=os.getpid(), worker=group))
    lifeline.poll(None)
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    worker.join()
    end_descendants()
    lost = WorkerLostError(f"process {group} {ending(worker.exitcode or 0)}")
    lost.code = worker.exitcode
    with suppress(OSError):
        lifeline.send(lost)


def _work(requests: Connection, lifeline: Connection, stacks: int) -> None:
    os.setpgid(0, 0)
    lifeline.close()
    os.register_at_fork(after_in_child=requests.close)  # or a child would hide this one's death
    adopt_orphans()
    write_stacks_to(stacks)
    gc.enable()
    # These are preloaded, where a failure is reported.
    from nstar_services.executors.aftermath import Audit
    from nstar_services.executors.messages import Aftermath
    from nstar_services.executors.worker import answer

    with suppress(EOFError, ConnectionError):
        environment, folder, paths, audited = requests.recv()
        os.environ.clear()
        os.environ.update(environment)
        with suppress(OSError):
            os.chdir(folder)
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        aftermath = Audit().after_job if audited else Aftermath
        while True:
            requests.send((answer(requests.recv_bytes()), aftermath()))


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # without waiting for the workers, which their lifelines end
