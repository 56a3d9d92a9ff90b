"""The launch lines of musubi-tuner and DiffSynth become our options, or are refused by the flag at fault."""

import pytest
import yaml

from mindone_opensora.cli.legacy.tables.lora_trainers import LAUNCH_FLAGS
from mindone_opensora.cli.legacy.translate import known_options
from mindone_opensora.config.aliases import ALIASES
from mindone_opensora.config.schema import TrainConfig


def options(script, line, *words):
    config = yaml.safe_load(script("train", f"--print_config {line}", *words).out)
    return config | {
        name: value for section in config.values() if isinstance(section, dict) for name, value in section.items()
    }


def assert_has(found, **expected):
    assert {name: found[name] for name in expected} == expected


def test_musubis_line(script, tmp_path):
    (tmp_path / "d.toml").write_text("[[datasets]]\nimage_directory = 'a'")
    line = (
        "--task t2v-A14B --dit low.safetensors --dit_high_noise high.safetensors --vae v.pth --t5 t.pth --sdpa "
        "--mixed_precision bf16 --optimizer_type adamw8bit --optimizer_args weight_decay=0.1 betas=(0.8,0.9) "
        "--learning_rate 2e-4 --gradient_checkpointing --max_data_loader_n_workers 0 --persistent_data_loader_workers "
        "--network_module networks.lora_wan --network_dim 32 --timestep_sampling shift --discrete_flow_shift 7.0 "
        "--timestep_boundary 875 --max_train_epochs 16 --save_every_n_epochs 2 --lr_scheduler cosine --output_dir out "
        "--output_name kite --network_weights a.safetensors --base_weights b c --base_weights_multiplier 0.5 1 "
        "--sample_prompts p.txt --sample_every_n_epochs 4 --sample_at_first --dataset_config"
    )
    found = options(script, line, tmp_path / "d.toml")
    assert_has(found, family="wan", preset="2.2-t2v-a14b", expert="both", boundary_ratio=0.875, flow_shift=7)
    assert_has(found, pretrained_model_path="high.safetensors", pretrained_model_path_2="low.safetensors")
    assert_has(found, lora_rank=32, weight_decay=0.1, betas=[0.8, 0.9], scheduler="cosine_decay")
    assert_has(found, initial_lora_path=["a.safetensors"], base_lora_path=["b", "c"], base_lora_strength=[0.5, 1])
    assert_has(found, preview_prompt_path="p.txt", val_epochs=4, ckpt_save_epochs=2, epochs=16, output_name="kite")
    assert found["datasets"][0]["csv_path"] == "a" and found["num_parallel_workers"] == 1


@pytest.mark.parametrize(("side", "most", "least"), [("high", 0.417, 0), ("low", 1, 0.417)])
def test_diffsynths_line(script, side, most, least):
    line = (
        "--dataset_base_path data --dataset_metadata_path data/metadata.csv --height 480 --width 832 --num_frames 49 "
        f"--dataset_repeat 100 --model_id_with_origin_paths Wan-AI/A14B:{side}_noise_model/*,Wan-AI/A14B:vae.pth "
        "--learning_rate 1e-4 --num_epochs 5 --remove_prefix_in_ckpt pipe.dit. --output_path out --lora_base_model dit "
        f"--lora_target_modules q,o,ffn.0 --max_timestep_boundary {most} --min_timestep_boundary {least}"
    )
    found = options(script, line)
    assert_has(found, model_path="Wan-AI/A14B", expert=side, boundary_ratio=0.875, image_size=[480, 832], lora_rank=32)
    assert_has(found, csv_path="data/metadata.csv", video_folder="data", num_repeats=100, epochs=5)
    assert found["lora_targets"] == ["to_q", "to_out.0", "ffn.net.0.proj"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--task t2v-1.3B --network_module networks.lora_wan", {"lora_rank": 4, "lora_alpha": 1}),
        ("--task t2v-1.3B --network_module networks.lora_wan --network_weights a", {"lora_rank": None}),
        ("--task t2v-1.3B --timestep_sampling shift", {"flow_shift": 1}),
        ("--task t2v-1.3B --base_weights a b --base_weights_multiplier 0.5", {"base_lora_strength": [0.5, 1]}),
        ("--task t2v-A14B --min_timestep 875", {"expert": "high"}),
        ("--task t2v-14B --network_module networks.lora_wan --blocks_to_swap 20", {"offload_parameters": True}),
        ("--task t2v-14B --network_module networks.lora_wan --blocks_to_swap 0", {"offload_parameters": False}),
        (
            "--model_id_with_origin_paths a/Wan2.1-T2V-14B:* --lora_base_model dit "
            "--use_gradient_checkpointing_offload",
            {"offload_activations": True},
        ),
        ("--model_id_with_origin_paths a/Wan2.2-TI2V-5B:* --extra_inputs input_image", {"first_frame_probability": 1}),
        ("--model_id_with_origin_paths a/Wan2.1-I2V-14B:* --extra_inputs input_image", {"first_frame_probability": 0}),
        (
            "--model_id_with_origin_paths a/Wan2.2-I2V-A14B:high_noise_model/* --extra_inputs input_image,end_image",
            {"last_frame_probability": 1},
        ),
        (
            "--model_id_with_origin_paths a/Wan2.1-VACE-1.3B:* --lora_base_model vace "
            "--data_file_keys video,vace_video,vace_reference_image --extra_inputs vace_video,vace_reference_image",
            {"lora_rank": 32, "branch_only": True},
        ),
        ("--task flf2v-14B", {"preset": "2.1-flf2v-14b-720p"}),
    ],
)
def test_what_a_line_leaves_unsaid_is_as_its_trainer_has_it(script, line, expected):
    assert_has(options(script, line), **expected)


def test_diffsynths_files_go_to_their_options(script):
    paths = '[["d-00001-of-00002.safetensors", "d-00002-of-00002.safetensors"], "models_t5_umt5.pth", "Wan2.1_VAE.pth"]'
    found = options(script, "--model_paths", paths)
    assert_has(found, pretrained_model_path="d-00001-of-00002.safetensors", vae_checkpoint="Wan2.1_VAE.pth")
    assert found["t5_model_name_or_path"] == "models_t5_umt5.pth"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--task t2v-1.3B --fp8_base", "fp8_base = True is refused"),
        ("--task t2v-1.3B --optimizer_type prodigy", "AdamW is the only optimizer"),
        ("--task t2v-1.3B-FC", "no such model"),
        ("--model_id_with_origin_paths a/Wan2.1-VACE-1.3B:* --lora_base_model dit", "main blocks are not trained"),
        ("--model_id_with_origin_paths a/Wan2.1-T2V-14B:* --extra_inputs camera_control", "takes camera_control"),
        ("--dit a --min_timestep 200", "only an expert trains on a part"),
        ("--task t2v-A14B --min_timestep 200 --max_timestep 800", "reaches to noise or to data"),
        ("--task t2v-1.3B --discrete_flow_shift 3 --flow_shift 5", "--flow_shift sets flow_shift to '5'"),
        ("-c causalvae/tiny --network_weights a", "initial_lora_path, which this family lacks"),
    ],
)
def test_a_refusal_names_the_flag(script, line, cause):
    assert cause in script("train", f"--print_config {line}", status=2).err


def test_no_flag_hides_an_option():
    assert not LAUNCH_FLAGS.keys() & {*known_options(TrainConfig), *ALIASES}
