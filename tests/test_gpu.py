"""What only a GPU can show. Without one, `test_devices.py` checks where tensors are placed."""

import pytest
import torch
from test_devices import PLACED, called

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def full_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("component", PLACED, ids=lambda component: component.name)
def test_a_gpu_makes_what_a_cpu_makes(component):
    on_cpu, on_gpu = (called(component, device).cpu() for device in ("cpu", GPU))
    assert on_gpu.isclose(on_cpu, atol=1 / 255).float().mean() > 0.98  # a sign near zero may differ


def test_a_run_gives_the_counts_of_a_cpu(run, tiny_ddpm):
    own = {
        "defenses": "none,jpeg,rp,diffpure",
        "set": {"trail.prior": tiny_ddpm, "diffpure.prior": tiny_ddpm},
    }
    on_cpu, on_gpu = (
        run("mi-fgsm,trail", device=device, preset="small", workspace=device, **own)
        for device in ("cpu", "cuda")
    )
    assert on_gpu.flipped.tolist() == on_cpu.flipped.tolist()
