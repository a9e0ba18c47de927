"""One of two ranks of the SyncBatchNorm test. Usage: sync_worker.py DIRECTORY RANK DEVICE."""

import datetime
import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch_frontend.support import record_launches

import primkey.primitives.torch as pt

# The sizes of the two ranks' batches, step by step.
BATCH_SIZES = [(3, 3), (5, 1), (0, 4), (4, 0)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.act, self.flat = nn.ReLU(), nn.BatchNorm1d(8, momentum=None, affine=False)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        y = self.act(y)
        return self.flat(y[:, :, 0, 0]) + y.mean((2, 3))


def train_model(device, prepare=lambda model: model, rank=None):
    """Return each step's results for the shard of `rank`, or for the whole batch if it is None."""
    torch.manual_seed(0)
    model = Model().to(device)
    call, optimizer, steps = prepare(model), torch.optim.SGD(model.parameters(), 0.02), []
    for batch_sizes in BATCH_SIZES:
        x, target = torch.randn(sum(batch_sizes), 8, 3, 2) + 2, torch.randn(sum(batch_sizes), 8)
        if rank is not None:
            x, target = x.split(batch_sizes)[rank], target.split(batch_sizes)[rank]
        x = x.to(device).requires_grad_()
        optimizer.zero_grad()
        y = call(x)
        # DistributedDataParallel averages the ranks' gradients, where the whole batch sums them.
        world_size = 1 if rank is None else 2
        ((y * target.to(device)).sum() * world_size).backward()
        optimizer.step()
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        steps.append({"y": y.detach(), "dx": x.grad / world_size, "state": state})
    return steps


def wrap_in_ddp(model):
    pt.patch(pt.SyncBatchNorm.convert_sync_batchnorm(model))
    return nn.parallel.DistributedDataParallel(model)


class ProjectedBlock(nn.Module):
    """Fusing both layers in one region would swap their collectives, on one rank only."""

    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.BatchNorm1d(8), nn.ReLU()
        self.projection = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.SiLU())

    def forward(self, x):
        return self.head(self.act(self.norm(x) + self.projection(x)))


def list_fused_ops(model, x):
    """Return the post-ops of each kernel that has any, in a forward pass of `model`."""
    with record_launches() as launches:
        model(x)
    return [post_ops for post_ops in launches if post_ops]


def run_fused_blocks(device, rank):
    """Return what two patched models fuse, and the result for a batch that rank 1 has alone."""
    torch.manual_seed(0)
    block, model, x = ProjectedBlock().to(device), Model().to(device), torch.randn(4, 8).to(device)
    expected = block(x).detach()
    pt.patch(block := nn.SyncBatchNorm.convert_sync_batchnorm(block))
    pt.patch(pt.SyncBatchNorm.convert_sync_batchnorm(model))
    return {
        "results": (block(x[: 4 * rank]).detach(), expected[: 4 * rank]),
        "post_ops": list_fused_ops(block, x) + list_fused_ops(model, x.view(2, 8, 2, 1)),
    }


def run_edge_cases(device, rank):
    """Return the state after a batch that is empty on every rank, and the error for one value."""
    layer = pt.SyncBatchNorm(8, device=device)
    layer(torch.empty(0, 8, device=device, requires_grad=True)).sum().backward()
    try:
        layer(torch.ones(rank, 8, device=device))
    except ValueError as error:
        return layer.running_var.tolist(), layer.weight.grad.tolist(), str(error)


def list_transform_errors(device, rank):
    """Return the error of each transform. Rank 0 has one value per channel, and needs no kernel."""
    layer = pt.SyncBatchNorm(8, track_running_stats=False, device=device)
    x = torch.randn(1 + 3 * rank, 8, device=device)

    def run_dual_input():
        with forward_ad.dual_level():
            layer(forward_ad.make_dual(x, x))

    def run_dual_weight():
        with forward_ad.dual_level():
            weight = forward_ad.make_dual(x[0], x[0])
            torch.func.functional_call(layer, {"weight": weight}, x)

    errors = []
    for run_transform in (
        run_dual_input,
        run_dual_weight,
        lambda: torch.func.jvp(layer, (x,), (x,)),
        lambda: torch.func.grad(lambda x: layer(x).sum())(x),
        lambda: torch.vmap(layer)(x[None]),
    ):
        try:
            run_transform()
        except NotImplementedError as error:
            errors.append(str(error))
    return errors


def differentiate_twice(device, rank):
    """Return whether a patched layer's recorded gradient is right, and the error of its own."""
    layer = nn.SyncBatchNorm(8, device=device)
    pt.patch(layer)
    x = torch.randn(2 + rank, 8, device=device, requires_grad=True)
    plain, recorded = (
        torch.autograd.grad(layer(x), x, x.detach().cos(), create_graph=flag)[0]
        for flag in (False, True)
    )
    try:
        recorded.sum().backward()
    except NotImplementedError as error:
        return torch.equal(plain, recorded), str(error)


if __name__ == "__main__":
    output_directory, rank, device = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.backends.cudnn.allow_tf32 = False
    store, timeout = (output_directory / "store").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    results = {
        "steps": train_model(device, wrap_in_ddp, rank),
        "transform_errors": list_transform_errors(device, rank),
        "double_backward": differentiate_twice(device, rank),
        "fused": run_fused_blocks(device, rank),
        "edge_cases": run_edge_cases(device, rank),
    }
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()
