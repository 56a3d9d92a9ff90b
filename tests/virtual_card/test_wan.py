"""What the conformance suite's Wan lacks: the 5B's first frames and its VAE, and two experts that take turns."""

import pytest
import yaml

from mindone_opensora import read_clip
from mindone_opensora.config.load import Layer, dump, read_layers, resolve
from mindone_opensora.families.wan.options import WanTrainConfig
from tests.distributed import jobs
from tests.distributed.jobs import STEPS, TABLE, Job
from tests.virtual_card.cards import ON_THE_CARD, assert_follows, cards, latents_in, relative_error

pytestmark = [*ON_THE_CARD, pytest.mark.long]
SAMPLING = {"captions": ["a", "b"], "reference_path": [str(TABLE.parent / "clips/still.png"), ""], "batch_size": 2}
SAMPLING |= {"sampling_steps": 6, "flow_shift": 1, "save_latent": True, "image_size": [32, 96]}


def train(job, name, expert, **changes):
    settings = {
        "csv_path": str(TABLE),
        "train_steps": STEPS,
        "output_path": str(job.folder / name),
        "device_target": "CPU",
    }
    settings |= {
        "image_size": (32, 96),
        "num_frames": 9,
        "expert": expert,
        "boundary_ratio": 0.6,
        "optim_eps": 1e-6,
        **changes,
    }
    config = resolve(WanTrainConfig, [*read_layers("wan/tiny-ti2v"), Layer("The test", settings)])
    job.add(name, "train", yaml.safe_load(dump(config, flat=True)))


def test_two_cards_that_share_each_sample_follow_the_cpu(tmp_path_factory):
    cpu, card = (Job(tmp_path_factory.mktemp(name), ["no_zeros"]) for name in ("cpu", "card"))
    experts = SAMPLING | {"ckpt_path": cpu.folder / "high", "ckpt_path_2": cpu.folder / "low"}
    train(cpu, "high", "high")
    train(cpu, "low", "low", seed=1)
    cpu.add("sample", "sample", experts | {"device_target": "CPU"})
    cpu.add("alone", "sample", experts | {"device_target": "CPU", "boundary_ratio": 0.001})
    cpu = cpu.run(jobs.alone)
    shared = {"device_target": "Ascend", "sequence_parallel_shards": 2}
    train(card, "high", "high", **shared)
    card.add("sample", "sample", experts | shared)
    card = card.run(cards(2))

    assert_follows(card / "high", cpu / "high")
    assert relative_error(latents_in(card / "sample"), latents_in(cpu / "sample")) < 0.05
    assert relative_error(latents_in(cpu / "alone"), latents_in(cpu / "sample")) > 0.2
    assert [read_clip(path).shape for path in (card / "sample").glob("*.mp4")] == [(9, 32, 96, 3)] * 2
