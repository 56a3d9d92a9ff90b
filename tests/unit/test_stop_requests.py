import signal

import pytest

from mindone_opensora.backend.interrupts import collecting_stop_requests


@pytest.mark.parametrize(("number", "at_a_terminal"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_second_ctrl_c_aborts_also_when_it_arrives_as_sigterm(number, at_a_terminal):
    with collecting_stop_requests(at_a_terminal) as received:
        signal.raise_signal(number)
        assert received == [number]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)


def test_a_launchers_repeated_sigterm_still_lets_the_run_save():
    with collecting_stop_requests(False) as received:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert received == [signal.SIGTERM] * 2
