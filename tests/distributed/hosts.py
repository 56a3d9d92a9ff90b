"""Two hosts on one machine: network namespaces that a test makes, joins by a veth pair and removes."""

import os
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import pytest

from tests.distributed.jobs import LAUNCH

INTERFACE = "eth0"


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Host(NamedTuple):
    name: str
    address: str

    def running(self, command):
        """The command on this host, with its variables, as `jobs.started` takes them."""
        return ["ip", "netns", "exec", self.name, *command], {"MS_WORKER_IP": self.address}

    def set_link(self, state):
        _ip("-n", self.name, "link", "set", INTERFACE, state)

    def processes(self):
        return [int(word) for word in _ip("netns", "pids", self.name).split()]

    def kill_everything(self):
        for process in self.processes():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


@contextmanager
def two_hosts():
    """They reach each other and nothing else."""
    if os.geteuid() != 0:
        pytest.skip("Only root may make network namespaces.")
    hosts = [Host(f"opensora-{uuid.uuid4().hex[:12]}", f"10.0.0.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_ip, "netns", "delete", host.name)
            stack.callback(host.kill_everything)
        peer = ["peer", "name", INTERFACE, "netns", hosts[1].name]
        _ip("-n", hosts[0].name, "link", "add", INTERFACE, "type", "veth", *peer)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.set_link("up")
        yield hosts


def on_hosts(hosts, ranks_per_node=1, options=()):
    """A launch for `Job.run`, with launch.sh on each host."""

    def launch(command):
        shared = [f"--nodes={len(hosts)}", f"--ranks_per_node={ranks_per_node}", f"--master_addr={hosts[0].address}"]
        return [
            host.running([LAUNCH, *shared, *options, f"--node_rank={number}", f"--log_dir=logs{number}", *command])
            for number, host in enumerate(hosts)
        ]

    return launch


def by_mpirun(hosts, folder, options=()):
    """A launch with launch.sh on the first host. A script in `folder` stands in for ssh, and enters the second."""
    first, second = hosts
    shell = folder / "remote-shell"
    shell.write_text(
        f"#!/bin/sh\nshift\nexport MS_WORKER_IP={second.address}\n"
        f'exec ip netns exec {second.name} unshare --uts sh -c "hostname second; $*"\n'
    )
    shell.chmod(0o755)

    def launch(command):
        flags = ["--launcher=mpirun", f"--hosts={first.address},{second.address}", "--ranks_per_node=1", *options]
        words, variables = first.running([LAUNCH, *flags, *command])
        return [(words, variables | {"OMPI_MCA_plm_rsh_agent": str(shell), "OMPI_MCA_oob_tcp_if_include": INTERFACE})]

    return launch
