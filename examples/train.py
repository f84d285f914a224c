"""Trains a small autoencoder on the cells of an `.h5ad` file, which may be larger than memory.

Usage: python examples/train.py CELLS.h5ad, or on several processes
torchrun --standalone --nproc-per-node 2 examples/train.py CELLS.h5ad
"""

import os
import sys

import binsparse_rs as bsp
import torch
from torch import distributed, nn


def main(path: str) -> None:
    """Prints each epoch's loss, and the cells that all processes have seen in it."""
    device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu"
    cells = bsp.open(path).astype("float32")
    genes = cells.shape[1]
    model = nn.Sequential(nn.Linear(genes, 32), nn.ReLU(), nn.Linear(32, genes)).to(device)
    if shared := "RANK" in os.environ:
        distributed.init_process_group()
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    batches = cells.batches(128, shuffle=True, seed=0, device=device)
    for epoch in range(5):
        seen, errors = torch.zeros(len(cells), device=device), torch.zeros(1, device=device)
        for counts, rows in batches:
            loss = nn.functional.mse_loss(model(counts.log1p()), counts.log1p())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen[rows] += 1
            errors += loss.detach() * len(rows)
        if shared:
            distributed.all_reduce(seen)
            distributed.all_reduce(errors)
        if not shared or distributed.get_rank() == 0:
            once = int((seen == 1).sum())
            print(f"epoch {epoch}: loss {float(errors) / len(cells):.4f}, {once} cells seen once")
    if shared:
        distributed.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
