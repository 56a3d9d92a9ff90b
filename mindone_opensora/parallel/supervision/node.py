"""What launch.sh becomes: it runs the launcher, passes on requests to stop, and does as the hub says."""

import argparse
import ipaddress
import logging
import select
import signal
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mindone_opensora.parallel.supervision import messages
from mindone_opensora.parallel.supervision.attempt import Attempt
from mindone_opensora.parallel.supervision.hub import Hub, Rules
from mindone_opensora.parallel.supervision.messages import Clock, Contact, Line, NodeReport, Order

log = logging.getLogger(__name__)

_INTERVAL = 0.2  # seconds
_FAREWELL_SECONDS = 2


class Node:
    def __init__(self, options: argparse.Namespace, address: str) -> None:
        self.options, self.address, self.command = options, address, options.command
        is_msrun = self.command[0] == "msrun"
        limits = options.max_restarts, options.stuck_after, options.host_timeout
        self.rules = Rules(options.nodes if is_msrun else 1, options.ranks, *limits, self.command[0])
        self.report = NodeReport(node_id=uuid.uuid4().hex, node=options.node_rank)
        self.port = options.port if self.rules.nodes > 1 else 0  # the only node tells its ranks which one it got
        self.line, self.clock = Line(address, options.port), Clock()
        self.hub: Hub | None = None
        self.server = messages.socket_for(address)
        self.attempt: Attempt | None = None
        self.order: Order | None = None
        self.signals: list[int] = []
        self.stop_signal, self.printed, self.unanswered_seconds = 0, 0, 0.0

    @property
    def log_dir(self) -> Path | None:
        if not self.options.log_dir:
            return None
        return Path(self.options.log_dir, f"restart-{self.report.attempt}" if self.report.attempt > 0 else "")

    def serve(self, seconds: float) -> None:
        """The first node that can listen at the master's address is the hub."""
        if not (self.hub or self.order):
            with suppress(OSError):
                self.server.bind((self.address, self.port))
                self.port = self.server.getsockname()[1]
                self.server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
                self.hub = Hub(self.rules)
        if self.hub:
            for data, sender in messages.receive_all(self.server):
                report = messages.decode(data, messages.REPORT)
                if report and (order := self.hub.hear(report)):
                    with suppress(OSError):
                        self.server.sendto(messages.encode(order), sender)
            self.hub.hear(self.report)
            self.hub.tick(seconds)

    def converse(self, seconds: float) -> None:
        self.serve(seconds)
        if self.hub:
            order = self.hub.hear(self.report)
        else:
            order = self.line.newest_order()
            self.line.send(self.report)
        self.unanswered_seconds = 0 if order else self.unanswered_seconds + seconds
        if order and order.attempt >= self.report.attempt:
            self.order, self.report.job = order, order.job
            self.obey(order)

    def start(self, number: int) -> None:
        self.report.attempt, self.report.status, self.printed = number, None, 0
        command, options = self.command, self.options
        if number:
            where = f" Its logs are in {self.log_dir}." if self.log_dir else ""
            log.info("Restart %d of %d begins at %s.%s", number, options.max_restarts, time.strftime("%F %T"), where)
        if number and self.log_dir:
            command = list(command)
            command[command.index(f"--log_dir={options.log_dir}")] = f"--log_dir={self.log_dir}"
        contact = Contact(
            address=self.address,
            port=self.port,
            node_id=self.report.node_id,
            job=self.report.job if options.max_restarts else "",
            attempt=number,
            stuck_after=options.stuck_after,
            host_timeout=options.host_timeout,
        )
        self.attempt = Attempt(command, contact)

    def obey(self, order: Order) -> None:
        if order.attempt > self.report.attempt and not self.attempt:
            if order.action == "run" and not self.stop_signal:
                self.start(order.attempt)
            else:  # it is over before this node has begun it
                self.report.attempt, self.report.status, self.printed = order.attempt, 1, 0
        for text in order.news[self.printed :]:
            log.info("\n%s", text)  # a progress bar may have left its line open
            if self.log_dir and self.log_dir.is_dir():
                with suppress(OSError), (self.log_dir / "failure.txt").open("a", errors="backslashreplace") as file:
                    print(time.strftime("%F %T"), text, file=file)
        self.printed = max(self.printed, len(order.news))
        if self.attempt and order.action in ("end", "leave") and order.has_failed:
            self.attempt.end()

    def heed_signals(self) -> None:
        while self.signals:
            number = self.signals.pop(0)
            if not self.stop_signal:
                self.stop_signal = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
                if self.attempt:
                    log.info("Asking the ranks to save and stop.")
                    self.attempt.ask_to_stop(self.stop_signal)
            elif self.attempt and number == signal.SIGINT:  # a second Ctrl-C does not wait for the save
                self.attempt.end()

    def collect(self, seconds: float) -> None:
        if self.attempt:
            status = self.attempt.status(seconds)
            self.stop_signal = self.stop_signal or self.attempt.stop_signal
            if status is not None:
                self.attempt, self.report.status = None, status
        self.report.is_stopping = bool(self.stop_signal)

    def is_finished(self) -> bool:
        if self.attempt:
            return False
        if self.hub:
            return self.hub.is_done
        if self.stop_signal or not self.options.max_restarts or (self.order and self.order.action == "leave"):
            return True
        if self.unanswered_seconds > self.options.host_timeout or (self.order and self.line.is_refused):
            log.info(
                "error: The job's launch.sh at %s does not answer on UDP port %d, so no restart can be agreed on. "
                "Check that it runs, and that no firewall is in the way.",
                *(self.address, self.options.port),
            )
            self.report.status = 2 if self.report.status is None else self.report.status
            return True
        return False

    def take_leave(self) -> None:
        self.report.has_left = True
        self.line.newest_order()
        for _ in range(round(_FAREWELL_SECONDS / _INTERVAL)):
            self.line.send(self.report)
            time.sleep(_INTERVAL)
            if self.line.newest_order() or self.line.is_refused:
                return

    def repeat_errors(self) -> None:
        log.info("The job failed. Its logs are in %s.", self.log_dir)
        for path in sorted(self.log_dir.glob("*.log")) if self.log_dir else ():
            with suppress(OSError), path.open(errors="replace") as lines:
                for line in (line for line in lines if line.startswith("error: ")):
                    log.info("%s:%s", path, line.rstrip("\n"))

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda received, _: self.signals.append(received))
        self.serve(0)
        if not self.options.max_restarts:
            self.start(0)
        has_warned = False
        while True:
            seconds = self.clock.tick()
            self.heed_signals()
            self.collect(seconds)
            self.converse(seconds)
            if self.is_finished():
                break
            if not (has_warned or self.order) and self.unanswered_seconds > 60:
                has_warned = True
                place = self.address, self.options.port
                log.info("warning: Nothing answers at %s on UDP port %d yet, so no stuck rank is noticed.", *place)
            if self.hub and select.select([self.server], [], [], _INTERVAL)[0]:
                time.sleep(_INTERVAL / 4)  # many reports are then heard in one turn
            elif not self.hub:
                time.sleep(_INTERVAL)
        if not self.hub:
            self.take_leave()
        if self.stop_signal:
            return 128 + self.stop_signal
        if self.report.status and self.log_dir and self.log_dir.is_dir():
            self.repeat_errors()
        return self.report.status or 0


def _address_of(host: str) -> str:
    host = host.strip("[]")
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    found = socket.getaddrinfo(host, None)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _own_address(hosts: Sequence[str]) -> str:
    """The one from which this host reaches the others. mpirun may run on none of them."""
    for host in hosts:
        with suppress(OSError):
            address = _address_of(host)
            if not ipaddress.ip_address(address).is_loopback:
                with messages.socket_for(address) as probe:
                    probe.connect((address, 1))  # this only chooses a route, and sends nothing
                    return str(probe.getsockname()[0])
    return "127.0.0.1"


def main(arguments: Sequence[str]) -> int:
    """launch.sh has checked the arguments."""
    parser = argparse.ArgumentParser()
    for name in ("nodes", "node_rank", "ranks", "port", "max_restarts", "stuck_after", "host_timeout"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--master_addr", required=True)
    parser.add_argument("--hosts", default="")
    parser.add_argument("--log_dir", default="")
    divider = arguments.index("--")
    options = parser.parse_args(arguments[:divider], argparse.Namespace(command=arguments[divider + 1 :]))
    logging.basicConfig(stream=sys.stderr, format="%(message)s", level=logging.INFO)
    try:
        if options.command[0] == "msrun" and options.nodes > 1:
            address = _address_of(options.master_addr)
        else:
            address = _own_address([options.master_addr, *options.hosts.split(",")] if options.nodes > 1 else [])
    except OSError as error:
        log.info("error: Cannot find %s: %s. Pass its address as --master_addr.", options.master_addr, error)
        return 2
    return Node(options, address).run()
