import pytest

from mindone_opensora.commands.bench import families_benchmarks
from mindone_opensora.commands.extrapolation import Blocks, extrapolated, full_size


@pytest.mark.parametrize("full", [Blocks(40, 0, 0), Blocks(0, 39, 1), Blocks(7, 30, 3), Blocks(0, 0, 40)])
def test_a_few_blocks_of_each_kind_give_the_figures_of_all(full):
    def measure(blocks):
        assert Blocks.of(sum(blocks), blocks.kept()) == blocks
        return {"seconds": 5 + 7 * blocks.recomputed + 3 * blocks.keeping_attention + 2 * blocks.whole}

    depths = []
    found = extrapolated(full, lambda blocks: depths.append(sum(blocks)) or measure(blocks))
    assert found == measure(full) and 2 <= min(depths) <= max(depths) <= 5


def test_the_small_card_keeps_attention_on_the_host_and_hides_the_link():
    full = full_size(families_benchmarks()["wan-lora-32gb"])
    # 26.2 GiB of weights and 40 x 2.25 activations of 0.3125 GiB, each way, at 20 GB a second.
    assert full.blocks == (0, 40, 0) and full.link.busy == pytest.approx(2 * (26.17 + 28.12) * 2**30 / 20e9, rel=0.01)
    assert full.link.waited == pytest.approx(full.link.busy / 40)
