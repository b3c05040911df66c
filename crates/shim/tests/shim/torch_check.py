"""PyTorch under the shim. Each command prints numbers for the test that runs it."""

import sys
import time

import torch

MIB = 1 << 20


def fill() -> None:
    """The total MiB, as PyTorch sees it in two ways, and the MiB that it can allocate."""
    held: list[torch.Tensor] = []
    try:
        while True:
            held.append(torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        total = torch.cuda.get_device_properties(0).total_memory
        print(total // MIB, torch.cuda.mem_get_info()[1] // MIB, 64 * len(held))


def train() -> None:
    """The microseconds of a training step. The model is small, so launches are most of it."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(16, 64, 256, device="cuda")

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    steps = sorted(step() for _ in range(500))
    print(round(steps[len(steps) // 2] * 1e6))


{"fill": fill, "train": train}[sys.argv[1]]()
