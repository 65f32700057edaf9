import pytest

from tests.serve.in_process import ScriptedServer
from tests.serve.process import Server
from tests.text.scripted import scripted_model


@pytest.fixture(scope="session")
def server(smollm2):
    """SmolLM2 with its real weights. No test may make it compile, or log a failure."""
    with Server(smollm2, "--name", "smol", "--quantize", "int8", "--context", 1024, "--warm-up") as running:
        compiled = running.metric("jaxq_compilations_total")
        yield running
        assert running.metric("jaxq_compilations_total") == compiled > 0
        assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="session")
def scripted_server():
    tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")
    model = scripted_model("hermes", tokens=tokens, adds_bos=True)
    with ScriptedServer(model, key="secret", aliases={"claude-*": None, "gpt-5-codex": "m"}) as running:
        yield running


@pytest.fixture
def scripted(scripted_server):
    """A server whose model reasons, calls tools, fills in and adds BOS, and says "Hello." unless told."""
    scripted_server.engine.say()
    return scripted_server
