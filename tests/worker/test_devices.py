"""Which device a set of options gets, on hosts that are made up here."""

import sys
from types import SimpleNamespace

import pytest
import torch

from foveal import LLM, InputError
from foveal.options import EngineOptions
from foveal.parallel import launch
from foveal.worker import devices


def choose(**options):
    return devices.choose_device(EngineOptions("model", **options))


@pytest.fixture
def two_gpus(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("foveal.utils.system.NVIDIA_DRIVER_FILES", [__file__])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "T4")


def test_auto_takes_a_gpu_unless_it_is_hidden_or_declined(two_gpus, monkeypatch, caplog):
    assert choose() == choose(backend="torch") == choose(tensor_parallel_size=2) == "cuda"
    assert choose(device="cpu") == choose(backend="native") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (choose(), caplog.text) == ("cpu", "")


@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        (lambda m: m.setitem(sys.modules, "triton", None), r"the extra `gpu`: .*pip install .*gpu"),
        (lambda m: m.setattr(torch.version, "cuda", None), "built without CUDA"),
        (lambda m: m.setattr(torch.cuda, "is_available", bool), "no NVIDIA GPU.*nvidia-smi"),
        (
            lambda m: m.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5)),
            "T4 has compute capability 7.5, below 8.0",
        ),
    ],
)
def test_what_is_missing_is_an_error_for_cuda_and_a_notice_for_auto(
    two_gpus, monkeypatch, caplog, lack, cause
):
    lack(monkeypatch)
    with pytest.raises(InputError, match=cause) as error:
        choose(device="cuda")
    assert choose() == "cpu"
    assert str(error.value).partition(": ")[2] in caplog.text


@pytest.mark.parametrize(
    "option",
    [{"num_threads": 2}, {"quantization": "w8a8"}, {"cpu_offload_gb": 4}],
)
def test_an_option_of_the_cpu_s_is_never_ignored(two_gpus, caplog, option):
    [name] = option
    with pytest.raises(InputError, match=f"{name}.* is not supported on a GPU"):
        choose(device="cuda", **option)
    assert choose(**option) == "cpu"
    assert name in caplog.text


def test_every_rank_needs_a_gpu(two_gpus):
    with pytest.raises(InputError, match="4 in all, and this host has 2"):
        choose(tensor_parallel_size=2, data_parallel_size=2)


def test_cuda_without_a_gpu_fails_before_the_model_is_looked_for():
    with pytest.raises(InputError, match="device='cuda' cannot be used"):
        LLM("/no/such/model", device="cuda")


def test_each_rank_of_a_host_has_its_own_gpu(monkeypatch):
    monkeypatch.setattr("foveal.parallel.processes.Process", str)
    placed = [own for _, own in launch._on_this_host(object, 2, 2, None, on_gpus=True)]
    assert [(own.gpu, own.pinned) for own in placed] == [(i, ()) for i in range(4)]


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (2, "cuda")])
def test_under_ray_the_cluster_s_gpus_count(monkeypatch, gpus, device):
    monkeypatch.setattr(devices, "ray_cluster", lambda: SimpleNamespace(gpus=lambda: gpus))
    assert choose(distributed_executor_backend="ray", tensor_parallel_size=2) == device
