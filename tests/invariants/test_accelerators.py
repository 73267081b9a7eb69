"""What training on GPUs brings along: CUDA graphs, fused optimizers and other frameworks' wrappers."""

import pytest
import torch

from benches.verify_cases.styles import parts, updating
from preflight.invariants.record.inventory import Inventory
from preflight.invariants.record.summaries import HostCopy
from tests.support.verifying import finding, observed, problems


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    model = parts.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        parts.fit(model, optimizer, steps=3)
        with monkeypatch.context() as capture:
            capture.setattr(torch.cuda, "is_initialized", lambda: True)
            capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            capture.delattr(HostCopy, "__init__")
            parts.fit(model, optimizer, steps=1)

    report = observed(train)
    assert problems(report) == []
    assert "A CUDA graph was captured" in finding(report, "coverage").message


def test_a_torch_that_hides_the_loss_is_not_passed_in_silence(monkeypatch):
    monkeypatch.delattr(torch._C._autograd.SavedTensor, "unpack_hook")
    coverage = finding(observed(updating.float16_with_a_huge_scale, steps=3), "coverage")
    assert coverage.status == "unverified"
    assert "too old to show a loss's terms" in coverage.message


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_steps_that_a_fused_optimizer_skips_do_not_use_up_the_warm_up():
    report = observed(updating.float16_with_a_huge_scale, steps=3)
    assert [finding(report, name).status for name in ("frozen", "optimizer_parameters")] == ["pass"] * 2


def test_another_frameworks_wrapper_is_not_asked_what_only_torchs_knows():
    class DistributedDataParallel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = torch.nn.Linear(2, 2, bias=False)

    inventory, wrapper = Inventory(), DistributedDataParallel()
    assert inventory.name_of_root(wrapper) == "Linear"
    assert inventory.entries()[id(wrapper.module.weight)].wrappers == ()
