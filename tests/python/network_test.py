"""Four ranks on two hosts: network namespaces of this machine, joined by a link of 1 Gbit/s."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench/peers"))
import link  # noqa: E402

ELEMENTS = 1 << 22
TRAINS = f"""
import json, torch, zerocore as zc
from pathlib import Path

def sent():
    return int(Path("/sys/class/net/{link.DEVICE}/statistics/tx_bytes").read_text())

found = []
for settings in ({{}}, {{"ranks_per_node": 4}}, {{"gradient_bits": 4}}):
    model = torch.nn.ParameterList([torch.zeros(2, {ELEMENTS // 2})])
    opt = zc.Optimizer(model, rule="sgd", lr=1, precision="f32", **settings)
    opt.barrier()
    before = sent()
    opt.barrier()
    (model[0].flatten() * torch.arange({ELEMENTS}).remainder(251) * (opt.rank + 1)).sum().backward()
    opt.barrier()
    found.append(sent() - before)
    opt.step()
    error = model[0].flatten() + 2.5 * torch.arange({ELEMENTS}).remainder(251)
    assert error.abs().max() <= (3.5 * 252 / 7 / 2 if "gradient_bits" in settings else 0)
    opt.close()
print(json.dumps(found))
"""


class TwoHosts(unittest.TestCase):
    def setUp(self) -> None:
        try:
            self.hosts = self.enterContext(link.two_hosts())
        except subprocess.CalledProcessError as error:
            if "add" not in error.cmd[:3]:
                raise
            self.skipTest(f"this user cannot make a network namespace: {error.stderr.decode().strip()}")

    def test_hosts_are_found_by_name_and_a_gradient_crosses_their_link_once(self) -> None:
        job = os.environ | {
            "MASTER_ADDR": link.FIRST_ADDRESS,
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": link.DEVICE,
        }
        ranks = []
        for rank in range(4):
            named = ["unshare", "--uts", "sh", "-c", f'hostname host{rank // 2} && exec "$@"', "-"]
            command = ["ip", "netns", "exec", self.hosts[rank // 2], *named, sys.executable, "-c", TRAINS]
            place = {"RANK": str(rank), "WORLD_SIZE": "4"}
            ranks.append(subprocess.Popen(command, env=job | place, stdout=subprocess.PIPE, text=True))
            self.addCleanup(ranks[-1].kill)
        outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
        self.assertEqual([rank.returncode for rank in ranks], [0] * 4)
        in_two_levels, in_one, quantised = json.loads(outputs[0].splitlines()[-1])
        # The other host owns half of the elements. It gets one mean of those, or else each rank's own.
        half = ELEMENTS * 4 / 2
        self.assertAlmostEqual(in_two_levels / half, 1, delta=0.25)
        self.assertAlmostEqual(in_one / half, 2, delta=0.5)
        self.assertAlmostEqual(quantised / half, 4.25 / 32, delta=0.04)


if __name__ == "__main__":
    unittest.main()
