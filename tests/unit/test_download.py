"""Both hubs' real clients against a server on loopback: `download`, the list for `plan`, and life without a network."""

import dataclasses
import json
import shutil
import socket
import sys
import time

import pytest
import sentencepiece

from mindone_opensora import UserError
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.base.files import write_json
from mindone_opensora.commands.download import Download, downloads_of
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.encoders import t5
from mindone_opensora.encoders.lpips import Lpips
from mindone_opensora.encoders.spatial_vae import SpatialConfig
from mindone_opensora.families.cogvideox import vae as cogvideox_vae
from mindone_opensora.families.opensora import stdit3
from mindone_opensora.families.opensora import vae as opensora_vae
from mindone_opensora.families.wan import clip
from mindone_opensora.families.wan import vae as wan_vae
from mindone_opensora.families.wan.transformer import WanConfig
from mindone_opensora.modeling import loading
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights import hubs
from mindone_opensora.weights.export import write_folder
from mindone_opensora.weights.hubs import client
from mindone_opensora.weights.model import open_model
from tests import mock_hubs, small_models
from tests.parity.causal_networks import write_lpips

T5 = t5.T5Config(64, d_model=64, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
UMT5 = t5.UMT5Config(64, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
WAN = WanConfig((1, 2, 2), 1, 128, 36, 16, 8, 8, 12, 1, image_dim=32, added_kv_proj_dim=128)
OPEN_SORA = "--pretrained_model_path org/stdit --preset None --vae_checkpoint org/vae --t5_model_name_or_path org/t5"
PIPELINE = "--vae_checkpoint None --t5_model_name_or_path None --model_path"


def config_of(name, **options):
    layers = [*read_layers(name), Layer("The test", options)]
    return resolve_training(layers)


def save(architecture, folder):
    write_folder(loading.new_weights(architecture, 0), loading.describe_architecture(architecture), folder)
    (folder / "unused.bin").write_bytes(b"another format of the same weights")


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    org = tmp_path_factory.mktemp("remote") / "org"
    small_models.write_model(stdit3.PRESETS, org / "stdit")
    networks = {"t5": T5, "vae": opensora_vae.PRESETS["tiny"], "wan/transformer": WAN, "wan/text_encoder": UMT5}
    networks["wan/vae"] = dataclasses.replace(wan_vae.PRESETS["full"], base_dim=4, decoder_base_dim=4)
    networks["wan/image_encoder"] = clip.ClipConfig(32, 48, 2, 16, image_size=16, patch_size=8, projection_dim=6)
    networks["cog/transformer"] = open_objective(config_of("cogvideox/tiny-t2v")).model.architecture
    networks |= {"cog/vae": cogvideox_vae.PRESETS["tiny"], "cog/text_encoder": T5}
    for name, architecture in networks.items():
        save(architecture, org / name)
    with (org / "t5/spiece.model").open("wb") as file:
        sentences = iter(["a cat runs", "the dog sits"])
        options = {"vocab_size": 20, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    schedulers = {"wan": {"_class_name": "UniPCMultistepScheduler", "flow_shift": 7.0}}
    schedulers["cog"] = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    for name, scheduler in schedulers.items():
        write_json(org / name / "scheduler/scheduler_config.json", scheduler | {"timestep_spacing": "trailing"})
        (org / name / "tokenizer").mkdir()
        shutil.copy(org / "t5/spiece.model", org / name / "tokenizer")
    return org.parent


@pytest.fixture
def server(remote, tmp_path, monkeypatch):
    with mock_hubs.serving(remote) as server:
        mock_hubs.direct_clients(monkeypatch, server, tmp_path, tmp_path / "huggingface", tmp_path / "modelscope")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture(params=["huggingface", "modelscope"])
def chosen_hub(request, server, monkeypatch):
    if request.param == "modelscope":
        pytest.importorskip("modelscope_hub")
    monkeypatch.setenv("OPENSORA_HUB", request.param)
    return request.param


def cut_off(server):
    server.stop()
    client._probes.clear()


def folders(server, ending=".safetensors"):
    return sorted(name.rpartition("/")[0].removeprefix("org/") for _, name in server.served if name.endswith(ending))


WAN_PARTS = ["wan/image_encoder", "wan/text_encoder", "wan/transformer", "wan/vae"]
COG_PARTS = ["cog/text_encoder", "cog/transformer", "cog/vae"]
JOBS = [
    (f"-c opensora-v1-2/tiny {OPEN_SORA}", ["stdit", "t5", "vae"]),
    (f"-c opensora-v1-2/tiny {OPEN_SORA} --text_embed_folder texts", ["stdit", "vae"]),
    ("-c opensora-vae/tiny --pretrained_model_path org/vae", ["vae"]),
    (f"-c wan/tiny-i2v {PIPELINE} org/wan --image_encoder_path None", WAN_PARTS),
    (f"-c cogvideox/tiny-t2v {PIPELINE} org/cog", COG_PARTS),
    ("--ckpt_path org/wan", WAN_PARTS),
    ("--ckpt_path org/cog --vae_checkpoint random:tiny", COG_PARTS[:2]),
    (
        "-c opensora-v1-2/sample --ckpt_path org/stdit --vae_checkpoint org/vae --t5_model_name_or_path org/t5",
        ["stdit", "t5", "vae"],
    ),
]


@pytest.mark.parametrize(("flags", "networks"), JOBS)
def test_download_fetches_just_what_a_job_then_opens_without_a_network(flags, networks, chosen_hub, server, script):
    printed = script("download", flags).out
    assert folders(server) == networks and not folders(server, ".bin")
    assert {source for source, _ in server.served} == {chosen_hub}
    cut_off(server)
    assert script("download", flags).out == printed and "without a network" in printed


def test_hf_hub_offline_keeps_both_clients_to_their_caches(chosen_hub, server, monkeypatch):
    folder = hubs.locate("org/t5")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert hubs.locate("org/t5") == folder
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        hubs.locate("org/vae")
    assert folders(server) == ["t5"]


def test_the_cache_serves_when_the_hub_refuses_every_request(chosen_hub, server, tmp_path):
    folder = hubs.locate("org/wan/transformer")
    server.root = tmp_path / "nothing"
    assert hubs.locate("org/wan/transformer") == folder


def test_an_unreachable_hub_is_an_error_with_three_remedies(server):
    cut_off(server)
    with pytest.raises(UserError, match=r"cannot be reached.*HF_ENDPOINT.*OPENSORA_HUB=modelscope.*opensora download"):
        hubs.locate("org/t5")


def test_a_repository_that_does_not_exist_is_named(chosen_hub):
    with pytest.raises(UserError, match=r"did not supply org/absent.*Check the spelling"):
        hubs.locate("org/absent")


def test_a_prefix_chooses_the_hub_whatever_the_variable_says(chosen_hub, server):
    pytest.importorskip("modelscope_hub")
    for source in ("modelscope:org/t5", "modelscope://org/vae", "hf://org/stdit"):
        hubs.locate(f"{source}/config.json")
    assert [source for source, _ in server.served] == ["modelscope", "modelscope", "huggingface"]


def test_the_variable_sends_a_shipped_name_to_its_owner_on_modelscope(server, monkeypatch):
    pytest.importorskip("modelscope_hub")
    monkeypatch.setenv("OPENSORA_HUB", "modelscope")
    assert hubs.HubSource("THUDM/CogVideoX-2b/vae").client.repository == "ZhipuAI/CogVideoX-2b"
    assert hubs.HubSource("modelscope:THUDM/CogVideoX-2b").client.repository == "THUDM/CogVideoX-2b"


def test_a_missing_client_and_an_unknown_hub_are_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(UserError, match="pip install modelscope-hub"):
        hubs.locate("modelscope:org/t5")
    monkeypatch.setenv("OPENSORA_HUB", "scope")
    with pytest.raises(UserError, match="OPENSORA_HUB is 'scope'"):
        hubs.locate("org/t5")


def test_a_peft_lora_on_a_hub_brings_its_alpha(chosen_hub, remote, tmp_path):
    ours, peft = small_models.write_lora(remote / "org/stdit", tmp_path / "lora", "qkv"), remote / "org/lora"
    write_json(peft / "adapter_config.json", {"lora_alpha": 6})
    shutil.copy(ours / "model.safetensors", peft / "adapter_model.safetensors")
    name = "spatial_blocks.0.attn.qkv.weight"
    assert open_model("org/stdit", "org/lora").read(name) == pytest.approx(open_model("org/stdit", ours, 3).read(name))


def test_the_list_has_sizes_and_fetches_no_weights(chosen_hub, server, remote):
    sources = dict.fromkeys(("vae_checkpoint", "image_encoder_path")) | {"t5_model_name_or_path": "org/t5"}
    config = config_of("wan/tiny-i2v", model_path="org/wan", **sources)

    def expected(option, source, is_present=False):
        size = sum(file.stat().st_size for file in (remote / source).iterdir() if file.suffix != ".bin")
        return Download(option, source, size, is_present)

    parts = [expected("model_path", f"org/wan/{part}") for part in ("transformer", "vae", "image_encoder")]
    assert sorted(downloads_of(config)) == sorted([*parts, expected("t5_model_name_or_path", "org/t5")])
    assert not folders(server)
    hubs.locate("org/t5")
    cut_off(server)
    unknown = [part._replace(bytes=None) for part in parts]
    assert sorted(downloads_of(config)) == sorted([*unknown, expected("t5_model_name_or_path", "org/t5", True)])


def test_the_list_waits_once_for_a_hub_that_never_answers(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(hubs, "_BRIEF_SECONDS", 0.2)
        start, found = time.monotonic(), downloads_of(config_of("cogvideox/2b-lora"))
    assert time.monotonic() - start < 5
    assert [(each.source.rpartition("/")[2], each.bytes) for each in found] == [
        (part, None) for part in ("transformer", "vae", "text_encoder")
    ]


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("opensora-v1-2/stage1", "org/t5", T5),
        ("cogvideox/2b-lora", "org/t5", T5),
        ("wan/2.1-t2v-1.3b-lora", "org/wan/text_encoder", UMT5),
        ("opensora-v1-2/stage1", "local", T5),
        ("opensora-v1-2/stage1", "org/absent", t5.PRESETS["xxl"]),
    ],
)
def test_plan_sizes_the_text_encoder_by_its_config(name, source, expected, server, remote, tmp_path, caplog):
    write_json(tmp_path / "local/config.json", json.loads((remote / "org/t5/config.json").read_text()))
    given = {"t5_model_name_or_path": source, "pretrained_model_path": None}
    config = config_of(name, **given | config_of(name, **given).offline_settings())
    assert open_objective(config).model.text.architecture == expected
    assert ("size XXL" in caplog.text) == (source == "org/absent") and not folders(server)


@pytest.mark.parametrize("present", [["spiece.model", "tokenizer.json"], ["tokenizer.json"], []])
def test_t5_brings_the_vocabulary_that_it_will_read(present, chosen_hub, server, tmp_path, script):
    server.root = tmp_path / "other"
    save(T5, server.root / "org/t5")
    for name in present:
        (server.root / "org/t5" / name).write_text(name)
    printed = script("convert", "org/t5 converted").err
    assert [name for name in present if (tmp_path / "converted" / name).exists()] == present[:1]
    assert ("has no tokenizer" in printed) == (not present)


def test_download_fetches_a_vae_of_any_kind_for_reconstruct(server, tmp_path, script):
    server.root = tmp_path / "other"
    save(SpatialConfig(block_out_channels=(32, 32), layers_per_block=1), server.root / "org/flat")
    assert "`reconstruct` can run" in script("download", "--vae_checkpoint org/flat").out
    assert folders(server) == ["flat"]
    printed = script("download", "-c opensora-v1-2/tiny --vae_checkpoint org/flat", status=2).err
    assert "Set --vae_checkpoint to the VAE that belongs to this model" in printed


def test_lpips_needs_nothing_of_the_hub_but_its_weights(chosen_hub, server, tmp_path, script):
    server.root = tmp_path / "other"
    (server.root / "org").mkdir(parents=True)
    folder = write_lpips(server.root / "org/vgg", loading.random_weights(Lpips(PORTABLE), 5))
    flags = f"--vae_checkpoint random:tiny --eval_lpips --vgg_checkpoint org/vgg --lpips_linear_path {folder}"
    hubs.locate("org/vgg/model.safetensors")
    cut_off(server)
    assert "without a network" in script("download", flags).out
    printed = script("download", flags.replace("org/vgg ", "org/other "), status=2).err
    assert "LPIPS needs VGG-16" in printed and "cannot be reached" in printed and "Name a mirror" in printed
