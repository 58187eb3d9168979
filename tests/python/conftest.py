import os
from pathlib import Path

import pytest
import torch
from support import Device

import upslope

os.environ.setdefault("ASCEND_HOME_PATH", str(Path(upslope._core.install_root()) / "cann_emulator"))
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=["cpu", "npu", "cuda"])
def device_name(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert "cuda" not in os.environ.get("UPSLOPE_TEST_REQUIRE", ""), "PyTorch finds no card"
        pytest.skip("PyTorch finds no card")
    return request.param


@pytest.fixture
def device(device_name):
    """Where PyTorch's tensors go."""
    torch.manual_seed(0)
    with Device(device_name) as place:
        yield place
