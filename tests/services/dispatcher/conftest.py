import pytest

from tests.support.lab import EXECUTORS, Lab, Probe


@pytest.fixture(scope="package", params=EXECUTORS)
def executor(request):
    return request.param


@pytest.fixture(scope="package")
def service(tmp_path_factory, executor):
    """One dispatcher with one worker, for all the tests that leave it standing."""
    with Lab(
        tmp_path_factory.mktemp("lab"), executor, NSTAR_WORKERS="1", OMP_NUM_THREADS="64"
    ) as lab:
        lab.command = lab.dispatcher()
        yield lab


@pytest.fixture
def lab(service):
    yield service
    for status in service.store.sweeps(limit=1000).items:
        if not status.ended:
            service.store.cancel(status.id)
    assert service.command.process.poll() is None, service.command.log


@pytest.fixture
def probe(tmp_path):
    return Probe(tmp_path)
