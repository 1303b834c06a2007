"""The workload under `torch.distributed.pipelining`: 1F1B on gloo, one stage in each process."""

import os
from collections.abc import Callable

import jax
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

from benchmarks.workload import HEAD_WIDTH, LEARNING_RATE, Block, Workload


class TorchBlock(nn.Module):
    """One block of the workload, from torch's own fused layers."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({name: _layer(weights) for name, weights in block.items()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = self.layers
        qkv = layers["qkv"](layers["attn_norm"](x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + layers["proj"](mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(layers["up"](layers["mlp_norm"](x)), approximate="tanh")
        return x + layers["down"](hidden)


def _layer(weights: Block) -> nn.Module:
    is_dense = "kernel" in weights
    layer = nn.Linear(*weights["kernel"].shape) if is_dense else nn.LayerNorm(len(weights["scale"]))
    weight = weights["kernel"].T if is_dense else weights["scale"]
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(weights["bias"])})
    return layer


def make_step(workload: Workload, store: str) -> Callable[[], float | None]:
    """A function that takes one step, and in the last process gives its loss."""
    rank, ranks = jax.process_index(), jax.process_count()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    depth = workload.blocks // ranks
    module = nn.Sequential(*map(TorchBlock, workload.params()[rank * depth : (rank + 1) * depth]))
    stage = PipelineStage(module, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, workload.micro_batches, functional.mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)
    batch = {name: torch.tensor(x) for name, x in workload.batch().items()}

    def step() -> float | None:
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch["inputs"])
        else:
            schedule.step(target=batch["targets"], losses=losses, return_outputs=False)
        optimizer.step()
        return torch.stack(losses).mean().item() if losses else None

    return step
