"""Four ranks on two hosts: network namespaces of this machine, joined by a link of 1 Gbit/s."""

import json
import os
import subprocess
import sys
import unittest

ELEMENTS = 1 << 22
TRAINS = f"""
import json, torch, zerocore as zc
from pathlib import Path

def sent():
    return int(Path("/sys/class/net/cable/statistics/tx_bytes").read_text())

found = []
for ranks_per_node in (0, 4):
    model = torch.nn.ParameterList([torch.zeros({ELEMENTS})])
    opt = zc.Optimizer(model, rule="sgd", lr=1, precision="f32", ranks_per_node=ranks_per_node)
    opt.barrier()
    before = sent()
    opt.barrier()
    (model[0] * torch.arange({ELEMENTS}).remainder(251) * (opt.rank + 1)).sum().backward()
    opt.barrier()
    found.append(sent() - before)
    opt.step()
    assert torch.equal(model[0], -2.5 * torch.arange({ELEMENTS}).remainder(251))
    opt.close()
print(json.dumps(found))
"""


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class TwoHosts(unittest.TestCase):
    def setUp(self) -> None:
        self.hosts = [f"zerocore-{os.getpid()}-{number}" for number in range(2)]
        try:
            for host in self.hosts:
                ip("netns", "add", host)
                self.addCleanup(ip, "netns", "delete", host)
        except subprocess.CalledProcessError as error:
            self.skipTest(f"this user cannot make a network namespace: {error.stderr.decode().strip()}")
        ip("-n", self.hosts[0], *f"link add name cable type veth peer name cable netns {self.hosts[1]}".split())
        for number, host in enumerate(self.hosts):
            ip("-n", host, "address", "add", f"192.0.2.{number + 1}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", host, "link", "set", "dev", device, "up")
            ip("netns", "exec", host, *"tc qdisc add dev cable root tbf rate 1gbit burst 256kb latency 100ms".split())

    def test_hosts_are_found_by_name_and_a_gradient_crosses_their_link_once(self) -> None:
        job = os.environ | {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
        ranks = []
        for rank in range(4):
            named = ["unshare", "--uts", "sh", "-c", f'hostname host{rank // 2} && exec "$@"', "-"]
            command = ["ip", "netns", "exec", self.hosts[rank // 2], *named, sys.executable, "-c", TRAINS]
            place = {"RANK": str(rank), "WORLD_SIZE": "4"}
            ranks.append(subprocess.Popen(command, env=job | place, stdout=subprocess.PIPE, text=True))
            self.addCleanup(ranks[-1].kill)
        outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
        self.assertEqual([rank.returncode for rank in ranks], [0] * 4)
        in_two_levels, in_one = json.loads(outputs[0].splitlines()[-1])
        # The other host owns half of the elements. It gets one mean of those, or else each rank's own.
        half = ELEMENTS * 4 / 2
        self.assertAlmostEqual(in_two_levels / half, 1, delta=0.25)
        self.assertAlmostEqual(in_one / half, 2, delta=0.5)


if __name__ == "__main__":
    unittest.main()
