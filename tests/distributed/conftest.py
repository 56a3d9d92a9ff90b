"""Six launched jobs serve most of the tests here."""

import shutil

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, STEPS, TABLE, TRAINING, Job

VARIANTS = {
    f"stage{stage}{'-offload' * offload}": {
        "zero_stage": stage,
        "offload_optimizer": offload,
        "offload_parameters": offload and stage == 3,
        "use_recompute": stage == 3,
    }
    for stage in range(4)
    for offload in (False, True)
}
FURTHER = ("stage0-offload", "stage1", "stage2-offload", "stage3-offload")  # whose parts the other variants have too
WATCHED = {
    **{"val_csv_path": str(TABLE), "val_steps": 2, "val_batches": 3, "num_eval_timesteps": 2},
    **{"preview_prompts": ["a red corner"], "preview_size": (5, 24, 24), "preview_steps": 2},
    "ckpt_max_keep": 9,  # the best ones come in addition
}
_VALIDATED = {"val_csv_path": str(TABLE), "val_steps": 2, "val_batches": 1}
# Faults of one rank that end the job after two updates.
ENDINGS = {
    "lost-entry": ("lost_entry", 3, {"zero_stage": 3}),
    "lost-entry-shared": ("lost_entry", 3, {"sequence_parallel_shards": 2}),
    "no-memory": ("out_of_memory", 3, {}),
    "bad-validation": ("failing_validation", 2, _VALIDATED),
}
# 9 sites in a frame, which 2 ranks cannot share evenly.
SAMPLING = {"image_size": (40, 40), "num_frames": "5", "sampling_steps": 5, "save_latent": True, "save_format": "png"}
SAMPLING |= {"reference_path": [str(TABLE.parent / "clips/still.png")], "use_timestep_transform": False}
PROMPTS = ["a", "b c", "d"]


def sampling(one_process, **settings):
    return {"device_target": "CPU", "ckpt_path": one_process / "whole", "captions": ["a"], **SAMPLING, **settings}


@pytest.fixture(scope="session")
def cached(tmp_path_factory):
    return {"cache_folder": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="session")
def one_process(tmp_path_factory, cached):
    job = Job(tmp_path_factory.mktemp("one_process"))
    job.add("cache", "cache", TRAINING | cached)
    job.train("whole", gradient_accumulation_steps=2, **cached)
    job.train("begun", gradient_accumulation_steps=2, train_steps=MIDWAY, **cached, **WATCHED)
    job.add("sample", "sample", sampling(job.folder, captions=PROMPTS))
    return job.run(jobs.alone)


@pytest.fixture(scope="session")
def two_nodes(tmp_path_factory, cached, one_process):
    job = Job(tmp_path_factory.mktemp("two_nodes"))
    for name, settings in VARIANTS.items():
        if name not in FURTHER:
            job.train(name, **cached, **settings, **(WATCHED if name == "stage3" else {}))
    return job.run(jobs.msrun_nodes(2))


@pytest.fixture(scope="session")
def further_stages(tmp_path_factory, cached, one_process):
    job = Job(tmp_path_factory.mktemp("further_stages"))
    for name in FURTHER:
        job.train(name, **cached, **VARIANTS[name])
    return job.run(jobs.msrun_nodes(2))


@pytest.fixture(scope="session")
def saved_by_two(two_nodes):
    return two_nodes / "stage3" / "checkpoints" / f"step-{MIDWAY:08d}"


@pytest.fixture(scope="session")
def new_process(tmp_path_factory, cached, one_process, saved_by_two):
    job = Job(tmp_path_factory.mktemp("new_process"))
    shutil.copytree(one_process / "begun", job.folder / "continued")
    job.train("continued", gradient_accumulation_steps=2, resume="auto", **cached)
    job.train("from-two", gradient_accumulation_steps=2, resume=saved_by_two, **cached)
    return job.run(jobs.alone)


@pytest.fixture(scope="session")
def under_mpirun(tmp_path_factory, cached, one_process, two_nodes):
    job = Job(tmp_path_factory.mktemp("under_mpirun"))
    # As a job that died while it saved its last step: the steps are logged, and one file is cut short.
    shutil.copytree(two_nodes / "stage3", job.folder / "continued")
    shutil.rmtree(job.folder / f"continued/checkpoints/step-{STEPS - 1:08d}", ignore_errors=True)  # if it was the best
    (job.folder / f"continued/checkpoints/step-{STEPS:08d}/optimizer-00001.safetensors").write_bytes(b"cut")
    job.train("continued", resume="auto", **cached, **VARIANTS["stage3"])
    job.train("static", dynamic_shapes=False, zero_stage=2, **cached)

    def faulty(name, kind, at, **settings):
        settings = {"ckpt_save_steps": 1, "zero_stage": 2, "one_layer": True, **settings}
        job.train(name, {"kind": kind, "rank": 1, "at": at}, **settings)

    faulty("skip", "infinite_batch", [2], train_steps=3)
    faulty("streak", "infinite_batch", [2, 3], max_skipped_updates=2, ckpt_save_steps=None)
    faulty("broken", "broken_weights", [2], ckpt_max_keep=1, offload_optimizer=True)
    faulty("full", "full_disk", [2], ckpt_max_keep=1)
    faulty("stopped", "sigterm", [2], ckpt_save_steps=None)
    for name, (kind, call, settings) in ENDINGS.items():
        settings = {"ckpt_save_steps": None, "one_layer": True, **settings}
        job.train(name, {"kind": kind, "rank": 1, "at": [call]}, **settings)
        if name in ("lost-entry", "bad-validation"):
            job.train(f"{name}-resumed", resume=job.folder / name, **settings)
    for name, rank in (("flaky-on-one", 1), ("flaky-on-all", "all")):
        job.train(
            name, {"kind": "unreadable_once", "rank": rank, "at": [1]}, sequence_parallel_shards=2, one_layer=True
        )
    job.train("uneven-stage3", zero_stage=3, offload_parameters=True, one_layer=True)
    job.train("uneven-stage0", one_layer=True)
    job.train(
        "by-minutes", train_steps=3, ckpt_save_steps=None, ckpt_save_minutes=1e-9, ckpt_max_keep=2, one_layer=True
    )
    (job.folder / "four.csv").write_text("".join(TABLE.read_text().splitlines(keepends=True)[:5]))
    smaller = {"csv_path": job.folder / "four.csv", "video_folder": TABLE.parent, "train_steps": MIDWAY + 1}
    start = job.folder / "by-minutes" / "checkpoints" / f"step-{MIDWAY:08d}"
    job.train("smaller", resume=start, **smaller, one_layer=True)
    job.train("accepted", resume=start, accept_changes=True, **smaller, one_layer=True)
    rows = [f"{name}.mp4,a,1,32,32\n" for name in ("clips/plain", "gone0", "gone1", "gone2")]
    (job.folder / "gone.csv").write_text("".join(["path,text,num_frames,height,width\n", *rows]))
    stills = {"image_size": (32, 32), "num_frames": 1, "train_steps": 2, "one_layer": True}
    job.train("gone", csv_path=job.folder / "gone.csv", video_folder=TABLE.parent, max_lost_share=1, **stills)
    job.add("cache", "cache", TRAINING | {"cache_folder": job.folder / "cache"})
    (job.folder / "prompts.txt").write_text("\n".join(PROMPTS))
    job.add("sample", "sample", sampling(one_process, captions=[], prompt_path=job.folder / "prompts.txt"))
    return job.run(jobs.mpirun(2))


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory, cached, one_process, saved_by_two):
    job = Job(tmp_path_factory.mktemp("four_ranks"))
    fault = {"kind": "dead_decoder", "rank": 1, "at": [4]}
    job.train("two-by-two", fault, sequence_parallel_shards=2, zero_stage=2)
    four_way = {"sequence_parallel_shards": 4, "gradient_accumulation_steps": 2, "zero_stage": 1}
    job.train("from-two", resume=saved_by_two, **four_way, **cached)
    job.add("sample", "sample", sampling(one_process, sequence_parallel_shards=2))
    job.add("halves", "sample", sampling(one_process, sequence_parallel_shards=2, split_guidance=True))
    job.train("two-by-two-stage3", sequence_parallel_shards=2, **cached, **VARIANTS["stage3"])
    job.train(
        "lone-failure", {"kind": "out_of_memory", "rank": 2, "at": [2]}, ckpt_save_steps=1, zero_stage=2, one_layer=True
    )
    return job.run(jobs.bare_variables(4), ends_well=False)
