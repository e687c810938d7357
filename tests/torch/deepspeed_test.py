"""deepspeed_test.py PROGRAM: DeepSpeed and zerocore read the same files, and do the same. Exits with 77 if skipped."""

import importlib.util
import inspect
import json
import os
import random
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if not importlib.util.find_spec("deepspeed"):
    print("Skipped: DeepSpeed is not installed")
    sys.exit(77)

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # DeepSpeed would compile its Muon
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(sys.argv[1]).resolve().parent / "deepspeed_kernels"))
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja

import deepspeed  # noqa: E402
import torch  # noqa: E402
from deepspeed.ops import op_builder  # noqa: E402
from deepspeed.runtime import lr_schedules, precision_config  # noqa: E402
from deepspeed.runtime.config import DeepSpeedConfig  # noqa: E402
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler  # noqa: E402
from deepspeed.runtime.zero import config as zero_config  # noqa: E402
from deepspeed.runtime.zero.muon import muon_optimizer, original_muon  # noqa: E402
from deepspeed.utils import safe_get_full_fp32_param  # noqa: E402

PROGRAM = sys.argv[1]
SAMPLES = Path(__file__).resolve().parents[1] / "runtime" / "deepspeed"
RANKS, STEPS, SIZES = 2, 12, [300, 77]
BF16, FP16 = {"enabled": True}, {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}


def block(kind: str, **params: object) -> dict:
    return {"type": kind, "params": params}


def file(stage: int, optimizer: dict, passes: int = 1, **more: object) -> dict:
    sizes = {"train_batch_size": 4 * passes * RANKS, "train_micro_batch_size_per_gpu": 4}
    zero = {"stage": stage, "reduce_bucket_size": 2e2, "stage3_param_persistence_threshold": 0}
    return sizes | {"optimizer": optimizer, "zero_optimization": zero, "zero_allow_untested_optimizer": True} | more


ADAMW = block("AdamW", lr=0.02, betas=[0.8, 0.95], eps=1e-2, weight_decay=0.1)  # this eps makes the scale matter
SGD = block("SGD", lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.01)
WARMUP = block("WarmupLR", warmup_min_lr=1e-3, warmup_num_steps=6)
DECAY = block("WarmupDecayLR", warmup_max_lr=0.03, warmup_num_steps=4, total_num_steps=14, warmup_type="linear")
COSINE = block("WarmupCosineLR", warmup_min_ratio=0.1, warmup_num_steps=3, total_num_steps=10)
CYCLE = block("OneCycle", cycle_min_lr=0.01, cycle_max_lr=0.1, cycle_first_step_size=3, cycle_momentum=False)
FILES = {
    "defaults": {"train_batch_size": 2, "optimizer": {"type": "Adam"}},
    "adam_is_adamw": file(1, block("adam", lr=0.01, weight_decay=0.2), scheduler=WARMUP),
    "plain_adam": file(2, block("Adam", lr=0.01, weight_decay=0.2, adam_w_mode=False), 3, gradient_clipping=0),
    "torch_adam": file(3, block("Adam", lr=0.05, torch_adam=True), 2, gradient_clipping=5),
    "sgd": file(0, SGD, 3, scheduler=CYCLE, prescale_gradients=True, gradient_predivide_factor=2),
    "sgd_summed": file(2, block("SGD", lr=0.01), 2, gradient_allreduce_op="sum", gradient_clipping=0),
    "lion": file(2, block("Lion", weight_decay=0.5), zero_optimization={"stage": 2, "cpu_offload": True}),
    "bf16_stage0": file(0, ADAMW, 2, bf16=BF16, gradient_clipping=0),
    "bf16_stage1": file(1, ADAMW, 4, bfloat16=BF16, data_types={"grad_accum_dtype": "fp32"}, scheduler=COSINE),
    "bf16_stage2": file(2, SGD, 2, bf16=BF16, communication_data_type="fp32", scheduler=DECAY),
    "bf16_stage3": file(3, ADAMW, 2, bf16=BF16, scheduler=DECAY),
    "fp16_stage0": file(0, ADAMW, fp16={"enabled": True, "loss_scale": 1}),  # DeepSpeed omits to scale this loss
    "fp16_stage2": file(2, ADAMW, 2, fp16=FP16, scheduler=WARMUP),
    "fp16_stage3": file(3, SGD, fp16={"enabled": True, "loss_scale": 64}, gradient_clipping=2),
}


def problem(config: dict, passes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """First weights and gradients. They are so coarse that 16-bit sums of them are exact, in any order."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-64, 65, [sum(SIZES)], generator=generator) / 64
    gradients = torch.randint(-15, 16, [STEPS, passes, RANKS, sum(SIZES)], generator=generator) / 16
    gradients[0] = gradients[0].abs() + 1 / 16  # DeepSpeed's Lion takes the sign of 0 to be 1
    gradients[::3] /= 64  # these steps are too small to be clipped
    if "fp16" in config:
        gradients[[2, 3, 7], 0, 1, 5] = torch.inf
    return weights, gradients


class Layer(torch.nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight.clone())

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return (self.weight.float() * gradient).sum()


class Net(torch.nn.ModuleList):
    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        """A loss with that gradient."""
        return sum(layer(part) for layer, part in zip(self, gradient.split(SIZES), strict=True))


def compile_quickly(builders: list[type], rank: int) -> None:
    """DeepSpeed compiles its kernels on first use. Here each rank takes one, and does not optimise it."""
    for builder in builders:
        builder.cxx_args = lambda self, usual=builder.cxx_args: [*usual(self), "-O0", "-g0"]
    builders[rank]().load()


def train_with_deepspeed(rank: int, folder: Path) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo will do, and needs no compiling
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for matrix products, and we make none
    compile_quickly([op_builder.FusedAdamBuilder, op_builder.CPULionBuilder], rank)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    results = {}
    for name, config in FILES.items():
        net = Net(Layer(part) for part in problem(config, 1)[0].split(SIZES))
        engine = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=str(folder / name))[0]
        passes = engine.gradient_accumulation_steps()
        for gradients in problem(config, passes)[1].flatten(0, 1):
            engine.backward(engine(gradients[rank]))
            engine.step()
        masters = [safe_get_full_fp32_param(weight) for weight in net.parameters()]
        if masters[0] is None:
            masters = getattr(engine.optimizer, "fp32_groups_flat", net.parameters())
        results[name] = passes, torch.cat(list(masters)).tolist()
    (folder / f"results-{rank}").write_text(json.dumps(results))


def run(mode: str, config: dict | Path, numbers: Iterable[float] = ()) -> str:
    with tempfile.NamedTemporaryFile("w") as own:
        if isinstance(config, dict):
            print(json.dumps(config), file=own, flush=True)
        command = [PROGRAM, mode, own.name if isinstance(config, dict) else config]
        done = subprocess.run(command, input=" ".join(map(str, numbers)), capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def zerocore(mode: str, config: dict | Path, numbers: Iterable[float]) -> list[float]:
    return [float(word) for word in run(mode, config, numbers).split()]


class Training(unittest.TestCase):
    def test_one_file_and_the_same_gradients_give_the_same_weights(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, config in FILES.items():
            (folder / name).write_text(json.dumps(config))
        torch.multiprocessing.start_processes(train_with_deepspeed, [folder], RANKS, start_method="fork")
        results = json.loads((folder / "results-0").read_text())
        for name, config in FILES.items():
            with self.subTest(name):
                passes, theirs = results[name]
                first, gradients = problem(config, passes)
                if name.endswith("16_stage0"):  # there, DeepSpeed makes its moments by stepping on zeros
                    gradients = torch.cat([torch.zeros_like(gradients[:1]), gradients])
                numbers = [RANKS, len(gradients), *SIZES, *first.tolist(), *gradients.flatten().tolist()]
                ours = torch.tensor(zerocore("train", folder / name, numbers))
                gap, moved = (ours - torch.tensor(theirs)).abs().max(), (ours - first).abs().max()
                print(f"{name}: the weights moved by {moved:.1e}, and differ by {gap:.1e}")
                self.assertGreater(moved, 5e-3)
                self.assertLess(gap, 2e-6)


class Muon(unittest.TestCase):
    def test_a_matrix_and_a_vector_get_the_same_weights(self) -> None:
        adam = {"betas": [0.8, 0.9], "eps": 1e-2, "adam_w_mode": False}
        for params in [
            {},
            {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.1, "ns_method": "standard", "ns_steps": 1},
            {"lr": 0.01, "muon_lr": 0.03, "adam_lr": 0.002, "weight_decay": 0.1} | adam,
        ]:
            with self.subTest(params), mock.patch.object(original_muon, "ns_compute_dtype", lambda _: torch.float32):
                config = {"train_batch_size": 1, "optimizer": block("Muon", **params), "scheduler": WARMUP}
                first, gradients = problem(config, 1)
                matrix, vector = first.split(SIZES)
                net = Net([Layer(matrix.view(20, -1)), Layer(vector)])
                deepspeed.set_optimizer_flags(DeepSpeedConfig(config), net)
                groups = deepspeed.DeepSpeedEngine._muon_param_groups(net.parameters(), params)
                optimizer = muon_optimizer.MuonWithAuxAdam(groups, adam_w_mode=params.get("adam_w_mode", True))
                scheduler = lr_schedules.WarmupLR(optimizer, **WARMUP["params"])
                for gradient in gradients[:, 0, 0]:
                    for weight, part in zip(net.parameters(), gradient.split(SIZES), strict=True):
                        weight.grad = part.view_as(weight).clone()
                    torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
                    optimizer.step()
                    scheduler.step()
                numbers = [1, STEPS, *SIZES, *first.tolist(), *gradients[:, 0, 0].flatten().tolist()]
                ours = torch.tensor(zerocore("train", config, numbers))
                theirs = torch.cat([weight.detach().flatten() for weight in net.parameters()])
                self.assertLess((ours - theirs).abs().max(), 2e-6)


class Schedules(unittest.TestCase):
    def test_every_rate_is_deepspeeds(self) -> None:
        stairs = {"cycle_second_step_size": 7, "cycle_first_stair_count": 2, "decay_step_size": 5, "decay_lr_rate": 0.3}
        for scheduler in [
            WARMUP,
            DECAY,
            COSINE,
            CYCLE,
            block("OneCycle", **CYCLE["params"], **stairs),
            block("OneCycle", cycle_min_lr=0.1, cycle_max_lr=1),
            block("WarmupLR"),
            block("WarmupLR", warmup_num_steps=1),
            block("WarmupLR", warmup_num_steps=20, last_batch_iteration=5),
            block("WarmupDecayLR", total_num_steps=3000),
            block("WarmupDecayLR", total_num_steps=5, warmup_num_steps=9),
            block("WarmupCosineLR", total_num_steps=3000),
            block("WarmupLR", warmup_min_lr=[0.01, 0.02], warmup_max_lr=[0.125, 0.25]),
            block("WarmupDecayLR", total_num_steps=3000, warmup_max_lr=None),
            block("OneCycle", cycle_min_lr=[0.1, 0.2], cycle_max_lr=[1, 0.5], **stairs),
            block("LRRangeTest", lr_range_test_min_lr=[0.1, 0.2]),
            block("LRRangeTest"),
            block("LRRangeTest", lr_range_test_step_size=7, lr_range_test_step_rate=3, lr_range_test_staircase=True),
        ]:
            with self.subTest(scheduler):
                optimizer = torch.optim.SGD([{"params": torch.zeros(1), "lr": rate} for rate in (0.1, 0.5)])
                theirs = getattr(lr_schedules, scheduler["type"])(optimizer, **scheduler["params"])
                ours = zerocore("rates", file(0, SGD, scheduler=scheduler), range(4100))
                for step in range(4100):
                    for rate, group in zip(ours[2 * step : 2 * step + 2], optimizer.param_groups, strict=True):
                        self.assertAlmostEqual(rate, group["lr"], delta=1e-14, msg=step)
                    theirs.step()


class LossScale(unittest.TestCase):
    def scales(self, fp16: dict, overflows: list[int], head_start: bool) -> Iterator[float]:
        settings = precision_config.get_float16_config({"fp16": fp16}).dynamic_loss_scale_args()
        scaler = DynamicLossScaler(**settings, raise_error_at_min_scale=False)
        for before, overflow in zip([1, *overflows], overflows, strict=False):
            if head_start and before and not overflow:
                scaler.update_scale(False)
            with mock.patch.object(deepspeed.comm, "get_rank", lambda: 1):
                scaler.update_scale(overflow)
            yield scaler.cur_scale

    def test_it_backs_off_on_the_same_steps(self) -> None:
        overflows = random.Random(0).choices([0, 1], k=60)
        for fp16 in [{"enabled": True}, {"enabled": True, "hysteresis": 5, "min_loss_scale": 4}]:
            ours = zerocore("scales", {"fp16": fp16}, overflows)
            self.assertEqual(ours, list(self.scales(fp16, overflows, head_start=False)))

    def test_it_grows_one_step_sooner_in_each_run_of_clean_steps(self) -> None:
        for fp16, share in [({"enabled": True}, 0.001), (FP16, 0.25), (FP16 | {"hysteresis": 1}, 0.25)]:
            overflows = random.Random(1).choices([0, 1], [1 - share, share], k=int(8 / share) + 300)
            ours = zerocore("scales", {"fp16": fp16}, overflows)
            self.assertEqual(ours, list(self.scales(fp16, overflows, head_start=True)))


class Asked(dict):
    """Notes every key that is looked for."""

    keys_asked = set()

    def __contains__(self, key: str) -> bool:
        self.keys_asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default

    def keys(self) -> "Asked":
        return self


class Keys(unittest.TestCase):
    def test_every_top_level_key_is_known(self) -> None:
        DeepSpeedConfig(Asked(train_batch_size=1))
        self.assertGreater(len(Asked.keys_asked), 60)
        self.assertNotIn("ignores", run("keys", dict.fromkeys(Asked.keys_asked) | {"gradient_clipping": 1}))

    def test_every_key_of_a_block_is_known_and_its_default_is_taken(self) -> None:
        config = DeepSpeedConfig({"train_batch_size": 1})
        zero = zero_config.DeepSpeedZeroConfig(offload_param={}, offload_optimizer={})
        blocks = {
            "zero_optimization": zero.model_dump(mode="json") | zero.model_dump(mode="json", by_alias=True),
            "fp16": config.float16_config.model_dump() | {"enabled": True},
            "bf16": config.bfloat16_config.model_dump(),
            "activation_checkpointing": vars(config.activation_checkpointing_config),
            "flops_profiler": vars(config.flops_profiler_config),
            "comms_logger": deepspeed.comm.config.CommsLoggerConfig().model_dump(),
            "compile": config.compile_config.model_dump(),
            "hybrid_engine": config.hybrid_engine.model_dump(),
            "timers": {"throughput": config.timers_config.model_dump()},
        }
        self.assertNotIn("ignores", run("keys", blocks | config.monitor_config.model_dump()))

    def test_every_parameter_of_an_optimizer_or_scheduler_is_known(self) -> None:
        ops = deepspeed.ops
        optimizers = [("Adam", ops.adam.FusedAdam), ("Adam", torch.optim.AdamW), ("SGD", torch.optim.SGD)]
        optimizers += [("Lion", ops.lion.FusedLion), ("Lion", ops.lion.DeepSpeedCPULion)]
        optimizers += [("Lamb", ops.lamb.FusedLamb)]
        for kind, made_by in optimizers + [
            (name, getattr(lr_schedules, name)) for name in lr_schedules.VALID_LR_SCHEDULES
        ]:
            with self.subTest(made_by.__name__):
                parameters = list(inspect.signature(made_by).parameters.values())[1:]
                params = {one.name: 10 if one.default is one.empty else one.default for one in parameters}
                params.pop("max_grad_norm", None)  # DeepSpeed's engine refuses it
                role = "optimizer" if (kind, made_by) in optimizers else "scheduler"
                run("keys", {"optimizer": SGD} | {role: block(kind, **params)})

    @unittest.skipUnless(all(map(importlib.util.find_spec, ["transformers", "accelerate"])), "no Hugging Face")
    def test_auto_is_what_the_trainer_fills_in(self) -> None:
        from transformers import TrainingArguments
        from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

        sample = SAMPLES / "trainer_stage2.json"
        arguments = TrainingArguments(self.enterContext(tempfile.TemporaryDirectory()), use_cpu=True)
        theirs = HfTrainerDeepSpeedConfig(str(sample))
        theirs.trainer_config_process(arguments)
        theirs.trainer_config_finalize(arguments, SimpleNamespace(), 1000)
        lines = [line.split() for line in run("keys", sample).splitlines() if "(auto)" in line and "amp." not in line]
        self.assertEqual(len(lines), 12)
        for path, _, value, *_ in lines:
            self.assertEqual(json.loads(value), theirs.get_value(path), path)


if __name__ == "__main__":
    deepspeed.utils.logger.setLevel("ERROR")
    unittest.main(argv=sys.argv[:1] + sys.argv[2:], warnings="ignore")
