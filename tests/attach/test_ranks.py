"""Real process groups, on the CPU."""

import sys

import pytest
from launching import Launched, script
from otlp_receiver import free_port

SOURCE = """
import sys, torch
from torch import distributed, multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.up_proj, self.down_proj = nn.Linear(8, 32, bias=False), nn.Linear(32, 8, bias=False)

    def forward(self, input_ids):
        return self.down_proj(self.up_proj(self.embed(input_ids)))

def run(rank, address, how):
    distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model = Model()
    between = {
        "tensor": ({}, {}),
        "gathered": ({"output_layouts": Replicate()}, {"input_layouts": Replicate()}),
        "distributed": ({"use_local_output": False}, {"output_layouts": Shard(1)}),
    }
    if how in between:
        up, down = between[how]
        plan = {"up_proj": ColwiseParallel(**up), "down_proj": RowwiseParallel(**down)}
        parallelize_module(model, init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), plan)
    with torch.no_grad():
        model(torch.ones(1, 5, dtype=torch.long)).sum().item()
    distributed.barrier()
    distributed.destroy_process_group()

multiprocessing.start_processes(run, sys.argv[1:], 2, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize(
    ("how", "copies", "width"),
    [("tensor", 1, 16), ("gathered", 1, 16), ("distributed", 1, 16), ("data", 2, 32)],
)
def test_tensor_parallel_ranks_count_once_and_replicas_add_up(tmp_path, how, copies, width):
    command = [*script(tmp_path, SOURCE), f"tcp://127.0.0.1:{free_port()}", how]
    with Launched(tmp_path, command, GLOO_SOCKET_IFNAME="lo") as host:
        assert host.wait() == 0
        saved = host.saved
    assert (saved.tokens["input"], saved.steps[0].count) == (5 * copies, copies)
    flops = {row.name: row.flops for row in saved.bricks}
    assert flops["UpProjection"] == flops["DownProjection"] == copies * 2 * 5 * 8 * width
