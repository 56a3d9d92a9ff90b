"""Each registered family's tiny config, and the jobs that show its features. Nothing here names a family."""

import inspect
from functools import cached_property
from pathlib import Path

import yaml

from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.commands.convert import convert
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import Layer, dump, read_layers, resolve_training, shipped_configs
from mindone_opensora.media.write import write_lossless
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.run import checkpoint_path
from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, ROOT, STEPS, TABLE, Job
from tests.made_clips import numbered_frames
from tests.unit.test_datasets import fill_folder
from tests.unit.test_loss_masks import save_mask
from tests.virtual_card.cards import cards
from tests.virtual_card.faults import planted_in

SMALLER = yaml.safe_load(Path(__file__).with_name("smaller.yaml").read_text())
TRAINING = {
    **{"csv_path": str(TABLE), "device_target": "CPU", "num_parallel_workers": 1, "seed": 0},
    **{"train_steps": STEPS, "ckpt_save_steps": MIDWAY, "warmup_steps": 2, "use_ema": True, "max_grad_norm": 0.1},
    # Some gradients are rounding noise, which a smaller epsilon makes whole steps.
    "optim_eps": 1e-6,
}
# Images and clips of two lengths, at sizes that two ranks cannot always share evenly.
BUCKETS = {"32": {1: (0.5, 2), 9: (0.5, 1)}, "16x48": {1: (1.0, 2), 17: (1.0, 1)}}
TWICE, SHARED = {"gradient_accumulation_steps": 2}, {"sequence_parallel_shards": 2}
SIZE = (17, 16, 48)
LATENTS = {"use_vae_decode": False}
OFFLOADED = {"offload_parameters": True, "offload_activations": True}
INT8, SPARSE = {"int8": True}, {"sparsity": 0.64}
FAST = LATENTS | {"fast": True, "sampling_steps": 30}


def is_staged(name):
    return is_diffusion(name) and FAMILIES[name].options.is_staged


def is_diffusion(name):
    return issubclass(FAMILIES[name].options, DiffusionConfig)


class Case:
    """Each job runs when a test first needs it."""

    def __init__(self, name, folder):
        self.name, self.folder, self.schema = name, folder, FAMILIES[name].options
        self.is_diffusion = is_diffusion(name)
        self.cached = {"cache_folder": str(folder / "cache"), "cache_dtype": "fp32"} if self.is_diffusion else {}

    def config(self, **changes):
        tiny = [path for key, path in shipped_configs().items() if key.startswith(f"{self.name}/tiny")]
        tiny.sort(key=lambda path: path.stem != "tiny-i2v")  # where a family has several, one with a condition
        layers = read_layers(tiny[0] if tiny else Path(inspect.getfile(self.schema)).with_name("tiny.yaml"))
        smaller = {k: str(ROOT / v) if k.endswith("_path") else v for k, v in SMALLER.get(self.name, {}).items()}
        buckets = {"bucket_config": BUCKETS, "views_per_clip": 1}  # the windows that a cache holds
        settings = [TRAINING, buckets if self.is_diffusion else {}, smaller, changes]
        return resolve_training([*layers, *(Layer("The suite", each) for each in settings)])

    def file(self, path, **changes):
        path.write_text(dump(self.config(**changes)))
        return path

    def job(self, name):
        (self.folder / name).mkdir()
        return Job(self.folder / name, ["no_zeros"])

    def train(self, job, name, command="train", patches=(), **changes):
        config = self.config(output_path=str(job.folder / name), **changes)
        job.add(name, command, yaml.safe_load(dump(config, flat=True)), patches=patches)

    def lora(self):
        """The settings of a LoRA on the whole run."""
        base = {"pretrained_model_path": str(self.folder / "alone/whole")}
        return base | {"lora_rank": 2, "lora_alpha": 6, "use_ema": False} | self.cached | TWICE

    @cached_property
    def takes_image(self):
        return any(condition.required for condition in open_objective(self.config()).model.conditions)

    @cached_property
    def video(self):
        return write_lossless(self.folder / "video", numbered_frames(*SIZE))

    def sample(self, job, name, weights, patches=(), **changes):
        settings = {"ckpt_path": weights, "device_target": "CPU", "captions": ["a", "b c"], "batch_size": 2}
        settings |= {"num_frames": SIZE[0], "image_size": SIZE[1:], "sampling_steps": 5, "save_latent": True}
        if self.takes_image:
            settings["reference_path"] = [TABLE.parent / "clips/still.png"]
        job.add(name, "sample", settings | changes, patches=patches)

    @cached_property
    def alone(self):
        job = self.job("alone")
        self.train(job, "whole", **TWICE)
        self.train(job, "resumed", resume=str(checkpoint_path(job.folder / "whole", MIDWAY)), **TWICE, **self.watched())
        if self.is_diffusion:
            self.train(job, "cache", "cache", **self.cached)
            self.train(job, "lora", **self.lora())
            saved = str(checkpoint_path(job.folder / "lora", MIDWAY))
            self.train(job, "lora-resumed", resume=saved, csv_path=None, **self.lora())
            self.sample(job, "sample", job.folder / "whole")
            self.sample(job, "plain", job.folder / "whole", **LATENTS, batch_size=1)
            self.sample(job, "fast", job.folder / "whole", **FAST)
            for name, strength in (("kept", 0.04), ("changed", 0.8)):
                changing = {"video": [self.video], "strength": strength, "sampling_steps": 25, "guidance_scale": 2}
                self.sample(job, name, job.folder / "whole", **LATENTS, **changing, fast=name == "changed")
        return job.run(jobs.alone)

    @cached_property
    def half(self):
        job = self.job("half")
        cached = {"cache_folder": str(job.folder / "entries")}
        self.train(job, "cache", "cache", **cached)
        self.train(job, "whole", csv_path=None, **cached, **TWICE)
        return job.run(jobs.alone)

    @cached_property
    def continued(self):
        """The LoRA's saved file goes on, on stills and clips. Under a black mask it has nothing to learn."""
        job, saved = self.job("continued"), max((self.alone / "lora" / "loras").iterdir())
        for name, lengths in (("stills", [1, 1]), ("clips", [20])):
            fill_folder(job.folder / name, lengths, "a, b, c {}")
        datasets = [
            {"path": str(job.folder / name), "num_repeats": 2, "tag_shuffles": 2} for name in ("stills", "clips")
        ]
        own = self.lora() | {"initial_lora_path": [str(saved)], "csv_path": None, "datasets": datasets}
        own |= {"cache_folder": None, "gradient_accumulation_steps": 1, "weight_decay": 0, "trigger_word": "sks"}
        save_mask(job.folder / "corner.png")
        save_mask(job.folder / "black.png", black=slice(None))
        self.train(job, "black", **own, loss_mask_path=str(job.folder / "black.png"))
        own |= {"loss_mask_path": str(job.folder / "corner.png"), "preservation_weight": 1}
        self.train(job, "whole", **own)
        self.train(job, "resumed", **own, resume=str(checkpoint_path(job.folder / "whole", MIDWAY)))
        return job.run(jobs.alone)

    @cached_property
    def shortcuts(self):
        job, whole = self.job("shortcuts"), self.alone / "whole"
        self.sample(job, "int8", whole, **LATENTS, **INT8)
        self.train(job, "int8-lora", **self.lora(), **INT8, use_recompute=True)
        if self.schema.is_staged:
            self.sample(job, "sparse", whole, **SPARSE)
            self.train(job, "offloaded", **self.lora(), **OFFLOADED, **self.watched())
        return job.run(jobs.alone)

    def student(self):
        """The settings that distil the whole run, at a size that two ranks cannot share evenly."""
        own = {"objective": "distillation", "critic_updates": 2, "steps": 3, "critic_learning_rate": 1e-3}
        own |= {"image_size": SIZE[1:], "num_frames": SIZE[0], "cache_folder": None, "use_ema": True}
        return self.lora() | own

    @cached_property
    def distilled(self):
        job = self.job("distilled")
        assert self.alone
        self.train(job, "whole", **self.student())
        self.train(job, "resumed", **self.student(), resume=str(checkpoint_path(job.folder / "whole", MIDWAY)))
        self.sample(job, "sample", job.folder / "whole", **LATENTS, sampling_steps=3)
        return job.run(jobs.alone)

    def watched(self):
        held_out = {"val_csv_path": str(TABLE), "val_steps": MIDWAY + 1, "val_batches": 1}
        if not self.is_diffusion:
            return held_out
        held_out["num_eval_timesteps"] = 1
        if self.takes_image:
            held_out["preview_images"] = [str(TABLE.parent / "clips/still.png")]
        return held_out | {"preview_prompts": ["a"], "preview_size": SIZE, "preview_steps": 2}

    @cached_property
    def export(self):
        convert(str(self.alone / "whole"), self.folder / "export")
        return self.folder / "export"

    @cached_property
    def ranks(self):
        job, export = self.job("ranks"), self.export
        sequence = SHARED | TWICE if self.is_diffusion else {}
        self.train(job, "split", zero_stage=3, use_recompute=True, **sequence, **self.cached)
        if self.is_diffusion:
            self.train(job, "lora", zero_stage=3, **self.lora() | {"gradient_accumulation_steps": 1})
            self.sample(job, "sample", export, use_vae_decode=False, **SHARED)
            self.sample(job, "halves", export, split_guidance=True, **FAST)
        return job.run(jobs.mpirun(2))

    @cached_property
    def two_cards(self):
        job = self.job("two_cards")
        self.train(job, "zero", device_target="Ascend", zero_stage=3, **self.cached)
        self.train(job, "sequence", device_target="Ascend", **SHARED, **TWICE, **self.cached)
        return job.run(cards(2))

    @cached_property
    def card(self):
        """Run `alone` first, so that the CPU fills the cache."""
        job = self.job("card")
        settings = {"device_target": "Ascend"} | TWICE | self.cached
        self.train(job, "whole", **settings)
        self.train(job, "faulty", patches=[planted_in(self.name)], **settings)
        return job.run(cards(1))

    @cached_property
    def card_samples(self):
        job = self.job("card_samples")
        self.sample(job, "sample", self.export, device_target="Ascend")
        self.sample(job, "fast", self.export, device_target="Ascend", **FAST)
        return job.run(cards(1))
