"""The tool is strict, catches planted faults, and shows what the product does with other chips and sizes."""

import signal
import sys

import pytest

from tests.virtual_card.cards import ON_THE_CARD, on_card, probe, training

pytestmark = ON_THE_CARD


@pytest.fixture(scope="module")
def strictness():
    return probe("strictness", options=["--gib", 1])[0]


def test_it_computes_for_any_program_and_fresh_memory_holds_nans(strictness):
    assert strictness["sum"] == 256 and strictness["fresh"]


def test_a_kernel_that_it_lacks_is_named(strictness):
    assert "aclnnErfinv" in strictness["lacking"]


def test_it_refuses_what_mindspore_lets_through(strictness):
    assert "query is torch.float32" in strictness["fp32"]


def test_an_allocation_beyond_the_card_fails(strictness):
    assert "memory" in strictness["too large"].lower()


def test_a_compiled_graph_finds_a_weight_again_that_was_moved_to_the_host():
    totals, freed = zip(*probe("uses_after_offloading")[0], strict=True)
    assert totals == (2 * 256 * 256,) * 3 and min(freed) >= 2 * 256 * 256


@pytest.fixture(scope="module")
def planted():
    return probe("planted_faults")[0]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [("none", "passed"), ("scale", "differs by"), ("mask", "differs by"), ("fp32", "query is torch.float32")],
)
def test_a_planted_fault_in_attention_is_caught(planted, fault, outcome):
    assert outcome in planted[fault]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "no command"), (["--cards", 9, "true"], "from 1 to 8"), (["no-such-program"], "was not found")],
)
def test_a_mistake_on_its_command_line_is_named(words, message):
    assert message in on_card(*words, status=2)


def test_a_commands_own_options_and_status_pass_through():
    assert "--cards 3 -h" in on_card("sh", "-c", 'echo "$@"; exit 7', "sh", "--cards", 3, "-h", status=7)


def test_a_cap_beyond_a_32_gb_card_is_refused_before_any_work_with_one_that_fits(tmp_path):
    job = training("opensora-v1-2/stage2", tmp_path / "run")
    printed = on_card("--gib", 29.5, *job, "--max_device_memory", "55GB", status=2)
    assert "max_device_memory is 55GB, and this Ascend910B1 has 29.5 GiB free" in printed
    assert "--max_device_memory 27GB" in printed and not (tmp_path / "run").exists()


def test_a_first_generation_chip_is_refused_bf16(tmp_path):
    printed = on_card("--chip", "Ascend910ProB", *training("opensora-v1-2/tiny", tmp_path), status=2)
    assert "the Ascend910ProB has neither. Use a 910B or later" in printed


def test_doctor_names_the_chip_that_is_too_old():
    printed = on_card("--chip", "Ascend910ProB", "mindone-opensora", "doctor", status=2)
    assert "FAIL  Ascend910ProB (virtual card) with 64.0 GiB; bf16 and fused attention need a 910B" in printed


@pytest.mark.long
def test_a_card_that_refuses_unpadded_heads_gets_a_warning_and_the_usual_kernels():
    found, printed = probe("fast_kernels_or_not", options=["--narrow_attention"], trial=True)
    assert found == {"lenient": False, "passed": True}
    assert "the fast ones failed their trial" in printed and "not a multiple of 16" in printed


def test_a_crash_names_the_native_functions_that_it_came_from():
    program = "import ctypes; ctypes.CDLL('libascendcl.so').aclrtGetDeviceCount(None)"
    printed = on_card(sys.executable, "-c", program, status=-signal.SIGSEGV)
    assert "aclrtGetDeviceCount" in printed.partition("virtual card: the process crashed")[2]


def test_no_thread_is_left_to_use_mindspores_globals_while_the_process_destroys_them():
    assert probe("threads_at_exit")[1].rpartition("Threads:")[2].split() == ["1"]
