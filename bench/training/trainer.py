"""trainer.py NAME FOLDER: autocast's, FSDP2's, DeepSpeed's or the Python package's entry in compare.py's race."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from decoder import Decoder, Shape

sys.path.append(str(Path(__file__).resolve().parents[1] / "peers"))
from peer import deepspeed_on_cpus  # noqa: E402

MAX_NORM = 1.0
Backward = Callable[[torch.Tensor], torch.Tensor]  # from tokens to the loss, with its gradients in place
Update = Callable[[], object]


def fused_adamw(model: Decoder, rate: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.01, fused=True)


def in_plain_pytorch(model: Decoder, rate: float, autocast: bool) -> tuple[Backward, Update]:
    optimizer = fused_adamw(model, rate)

    def backward(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(tokens)
        loss.backward()
        return loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return backward, update


def fsdp2(model: Decoder, rate: float, stage: int, bf16: bool) -> tuple[Backward, Update]:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(model.embedding.device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=stage == 3)
    return in_plain_pytorch(model, rate, autocast=False)


def zerocore(model: Decoder, rate: float, stage: int, bf16: bool) -> tuple[Backward, Update]:
    import zerocore as zc

    optimizer = zc.Optimizer(
        model, lr=rate, weight_decay=0.01, stage=stage, precision="bf16" if bf16 else "f32", max_grad_norm=MAX_NORM
    )

    def backward(tokens: torch.Tensor) -> torch.Tensor:
        (loss := model(tokens)).backward()
        return loss

    return backward, optimizer.step


def deepspeed_zero(model: Decoder, rate: float, stage: int, bf16: bool) -> tuple[Backward, Update]:
    import deepspeed

    zero = deepspeed_on_cpus(stage, 8_000_000) if model.embedding.is_cpu else {"stage": stage}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": bf16},
        "gradient_clipping": MAX_NORM,
        "zero_optimization": zero,
    }
    deepspeed.init_distributed(dist.get_backend())
    engine: Any = deepspeed.initialize(model=model, optimizer=fused_adamw(model, rate), config=config)[0]

    def backward(tokens: torch.Tensor) -> torch.Tensor:
        loss = engine(tokens)
        engine.backward(loss)
        return loss

    return backward, engine.step


def main(name: str, folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    shape, on_gpu = Shape(**task["shape"]), task["device"] == "cuda"
    rank, ranks = os.environ.get("OMPI_COMM_WORLD_RANK", "0"), os.environ.get("OMPI_COMM_WORLD_SIZE", "1")
    torch.manual_seed(0)
    tokens = torch.randint(shape.vocabulary, (shape.batch, shape.length + 1)).to(task["device"])
    with tokens.device:
        model = Decoder(shape)
    if name == "autocast":
        backward, update = in_plain_pytorch(model, task["rate"], autocast=True)
    else:
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, DS_ACCELERATOR=task["device"])
        store = (folder / "store").as_uri()
        dist.init_process_group("nccl" if on_gpu else "gloo", store, rank=int(rank), world_size=int(ranks))
        settings = task["rate"], task.get("stage", 2), task.get("precision", "bf16") == "bf16"
        backward, update = {"FSDP2": fsdp2, "DeepSpeed": deepspeed_zero, "zerocore": zerocore}[name](model, *settings)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def peak_bytes() -> int:
        return torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    with open(folder / f"orders-{rank}") as orders, open(folder / "replies", "w") as replies:
        for order in orders:
            for _ in range(2 if on_gpu else 1):
                if ranks != "1":
                    dist.barrier()
                start = now()
                loss = backward(tokens)
                if order.strip() == "update":
                    start = now()
                update()
            print(now() - start, peak_bytes(), loss.item(), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
