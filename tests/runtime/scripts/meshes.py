"""Trains models on meshes of four processes, beside one device. They can share a single GPU.

Arguments name the cases to run, which are all by default.
"""

import dataclasses
import os
import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import autopar as ap
from benchmarks.plain_llama import PlainLlama
from tests.compiler.experts import layers
from tests.compiler.microbatch import coupled_losses
from tests.oracle import normal, relative_error


@dataclasses.dataclass
class Small:
    """A float32 loss and its arguments, with the methods of a `PlainLlama`."""

    loss: object
    args: tuple
    dtype: str = "float32"

    def gradient(self, params, batch):
        return jax.value_and_grad(self.loss)(params, batch)

    def arguments(self, examples, length):
        return self.args


def windowed(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(100, 0))


TP = dict.fromkeys(["*.[qkv]", "*.gate", "*.up", "*.head"], P(None, "tp"))
TP |= dict.fromkeys(["*.o", "*.down"], P("tp"))
SMALL = PlainLlama(2, 128, 256, 4, 2, 512, "float32")
SCANNED = dataclasses.replace(SMALL, depth=4, is_scanned=True)
NARROW = dataclasses.replace(SMALL, dtype="bfloat16")
WINDOWED = dataclasses.replace(NARROW, attention=windowed)
# The second layer's routing needs several rounds.
EXPERTS = Small(
    layers.loss_of(layers.by_inverse),
    ([layers.weights(0), layers.skewed(layers.weights(1))], normal(16, 6, layers.WIDTH)),
)
CONTRASTIVE = Small(coupled_losses.clip, (coupled_losses.PARAMS, coupled_losses.BATCH))
SINGLE = {"executor": "single_program"}
CASES = {
    "fsdp": (SMALL, {"fsdp": 4}, {}),
    "1F1B": (SCANNED, {"pp": 4}, {}),
    "VPP": (SCANNED, {"pp": 2, "dp": 2}, {"schedule_mode": "VPP", "vpp_degree": 2}),
    "ZBH1": (SMALL, {"pp": 2, "tp": 2}, {"schedule_mode": "ZBH1"}),
    "single_tp": (SMALL, {"pp": 2, "tp": 2}, SINGLE),
    "single_fsdp": (SMALL, {"pp": 2, "fsdp": 2}, SINGLE),
    "long_tp": (NARROW, {"fsdp": 2, "tp": 2}, {"accumulate_steps": 1}),
    "long_cp": (NARROW, {"dp": 2, "cp": 2}, {"accumulate_steps": 1}),
    "window": (WINDOWED, {"cp": 4}, {"accumulate_steps": 1}),
    "experts": (EXPERTS, {"ep": 4}, {"accumulate_steps": 2}),
    "coupled": (CONTRASTIVE, {"pp": 2, "dp": 2}, {}),
    "offload": (SCANNED, {"pp": 2, "fsdp": 2}, {}, {"activations": True}),
}


def share_one_gpu():
    """NCCL refuses two ranks on a GPU, unless it takes them for two hosts. They use loopback."""
    jax.config.update("jax_cuda_visible_devices", "0")
    os.environ |= {
        "NCCL_HOSTID": str(os.getpid()),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Kernels cannot be timed while the processes take turns.
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0",
    }


def two_steps(model, transform, params, batch):
    """The second step's loss and gradients."""

    def fn(params, batch):
        loss, grads = model.gradient(params, batch)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads), loss, grads

    step = transform(fn)
    return jax.tree.leaves(ap.gather(step(step(params, batch)[0], batch)[1:]))


def compare(model, axes, pipeline, offload=None):
    """In 16 bits, the error against float32 may be 1.5 times that of one device."""

    def parallel(fn):
        strategy = {"pipeline": {"accumulate_steps": 4, "executor": "jobs"} | pipeline}
        strategy["offload"] = offload
        options = {"shardings": TP if "tp" in axes else None, "donate_argnums": 0}
        return ap.parallelize(fn, ap.make_mesh(**axes), strategy=strategy, **options)

    is_narrow = model.dtype != "float32"
    args = jax.tree.map(np.asarray, model.arguments(*(4, 1024) if is_narrow else (16, 32)))
    exact = two_steps(dataclasses.replace(model, dtype="float32"), jax.jit, *args)

    def error(transform):
        return max(map(relative_error, two_steps(model, transform, *args), exact))

    found, allowed = error(parallel), 1.5 * error(jax.jit) if is_narrow else 1e-5
    assert found <= allowed, (found, allowed)
    return found


if __name__ == "__main__":
    share_one_gpu()
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in sys.argv[1:] or CASES:
        found = compare(*CASES[name])
        if jax.process_index() == 0:
            print(f"{name} on {jax.devices()[0].device_kind}: the worst leaf is {found:.1e} off")
