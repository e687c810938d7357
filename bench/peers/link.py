"""Two hosts on one machine: network namespaces, joined by a link of 1 Gbit/s. Making them needs root."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

DEVICE = "cable"
FIRST_ADDRESS = "192.0.2.1"


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Gives their names, for `ip netns exec`."""
    hosts = [f"zerocore-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], *f"link add name {DEVICE} type veth peer name {DEVICE} netns {hosts[1]}".split())
        for host, address in zip(hosts, [FIRST_ADDRESS, "192.0.2.2"], strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", DEVICE)
            for device in ("lo", DEVICE):
                ip("-n", host, "link", "set", "dev", device, "up")
            shaping = f"tc qdisc add dev {DEVICE} root tbf rate 1gbit burst 256kb latency 100ms"
            ip("netns", "exec", host, *shaping.split())
        yield hosts
