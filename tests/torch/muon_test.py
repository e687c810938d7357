"""muon_test.py PROGRAM: Muon against torch.optim.Muon, each with its own defaults."""

import subprocess
import sys
import unittest

import torch

PROGRAM = sys.argv.pop(1)


class AgainstPyTorch(unittest.TestCase):
    def test_five_steps_change_the_weights_alike_under_both_rate_scalings(self) -> None:
        torch.manual_seed(0)
        for shape in ((64, 192), (192, 64), (96, 96)):
            for scaling in ("original", "match_rms_adamw"):
                with self.subTest(shape=shape, scaling=scaling):
                    first, *gradients = torch.randn(6, *shape) * 0.02
                    theirs = first.clone().requires_grad_()
                    optimizer = torch.optim.Muon([theirs], adjust_lr_fn=scaling)
                    for theirs.grad in gradients:
                        optimizer.step()

                    values = torch.stack([first, *gradients]).flatten().tolist()
                    given = " ".join(map(str, [int(scaling != "original"), *shape, *values]))
                    printed = subprocess.run([PROGRAM], input=given, stdout=subprocess.PIPE, text=True, check=True)
                    ours = torch.tensor(list(map(float, printed.stdout.split()))).view(shape)
                    error = ((ours - theirs).norm() / (theirs - first).norm()).item()
                    print(f"{shape}, {scaling}: the changes differ by {error:.2%}")
                    self.assertLess(error, 0.04)


if __name__ == "__main__":
    unittest.main()
