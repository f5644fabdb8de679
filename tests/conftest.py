import pytest
from hypothesis import settings

import checkpoints
from foveal import LLM
from foveal.backends.native import _kernels
from foveal.backends.torch import TorchOps

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# This makes PyTorch's first calls safely, which transformers as an oracle needs too.
TorchOps("float32")


@pytest.fixture(params=_kernels.supported_isas())
def isa(request, monkeypatch):
    """Runs a test on every instruction set that this machine has."""
    monkeypatch.setenv("FOVEAL_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return checkpoints.save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture
def llm(text_folder):
    return LLM(text_folder)


@pytest.fixture
def vlm(vision_folder):
    return LLM(vision_folder)
