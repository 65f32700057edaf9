import pytest

from tests.serve.process import Server


@pytest.fixture(scope="session")
def server(smollm2):
    """SmolLM2 with its real weights. No test may make it compile, or log a failure."""
    with Server(smollm2, "--name", "smol", "--quantize", "int8", "--context", 1024) as running:
        compiled = running.metric("jaxq_compilations_total")
        yield running
        assert running.metric("jaxq_compilations_total") == compiled > 0
        assert "Traceback" not in running.log, running.log
