"""Tiny Wan pipelines of every kind, made by diffusers with weights from the parity formula."""

import inspect
import json
import string

import diffusers
import numpy as np
import tokenizers
import torch
import transformers

from mindone_opensora.families.wan.releases import NEGATIVE_PROMPT, SHAKY_CAMERA
from tests.reference.weights import make_weight

CHANNELS, TEXT_WIDTH, CLIP_WIDTH, WIDTH = 4, 32, 24, 36
TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 18, "ffn_dim": 48, "freq_dim": 32, "num_layers": 2}
TRANSFORMER |= {"in_channels": CHANNELS, "out_channels": CHANNELS, "text_dim": TEXT_WIDTH}
VACE = TRANSFORMER | {"num_layers": 3, "vace_layers": [0, 2], "vace_in_channels": 2 * CHANNELS + 64}
VAE = {"base_dim": 4, "z_dim": CHANNELS, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}
VAE |= {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [0.5, 1.5, 0.8, 1.2]}
VAE_2_2 = VAE | {"decoder_base_dim": 6, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
VAE_2_2 |= {"scale_factor_spatial": 16}


def filled(network, seed=0):
    """No tensor keeps a value that would hide a mistake, as zero biases and gains of one do."""
    for name, parameter in network.named_parameters():
        shape = (parameter.numel(),) if name.endswith("gamma") else parameter.shape
        values = make_weight(name.replace("gamma", "weight"), shape, seed)
        parameter.data = torch.from_numpy(values).reshape(parameter.shape)
    return network.eval()


def tokenizer_of(words, pre_tokenizer):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *dict.fromkeys(words)])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizer
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def text_encoder_of(tokenizer):
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    return filled(transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=len(tokenizer), **sizes)))


def scheduler_of(shift):
    """On the noise levels of Wan's makers, from 0.999. They were diffusers' too, before it took `sigmas`."""
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )
    usual = scheduler.set_timesteps
    if "sigmas" in inspect.signature(usual).parameters:
        scheduler.set_timesteps = lambda steps, **_: usual(sigmas=(1 - np.linspace(1, 1 / 1000, steps + 1))[:0:-1])
    return scheduler


def build(kind):
    """`kind` is t2v, i2v or flf2v (2.1, with CLIP), ti2v (the 5B), experts (2.2's i2v), vace or vace-experts."""
    characters = string.ascii_lowercase + " ,&一只猫在跑" + SHAKY_CAMERA + NEGATIVE_PROMPT
    tokenizer = tokenizer_of(characters, tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated"))
    parts = {"tokenizer": tokenizer, "text_encoder": text_encoder_of(tokenizer), "scheduler": scheduler_of(3.0)}
    parts["vae"] = filled(diffusers.AutoencoderKLWan(**VAE_2_2 if kind == "ti2v" else VAE))
    if kind.startswith("vace"):
        networks = [filled(diffusers.WanVACETransformer3DModel(**VACE), seed) for seed in (0, 1)]
        second = {"transformer_2": networks[1], "boundary_ratio": 0.8} if kind == "vace-experts" else {}
        return diffusers.WanVACEPipeline(**parts, transformer=networks[0], **second)
    fields = TRANSFORMER | ({"in_channels": 2 * CHANNELS + 4} if kind in ("i2v", "flf2v", "experts") else {})
    if kind in ("i2v", "flf2v"):
        fields |= {"image_dim": CLIP_WIDTH, "added_kv_proj_dim": WIDTH}
        fields |= {"pos_embed_seq_len": 20} if kind == "flf2v" else {}
        sizes = {"hidden_size": CLIP_WIDTH, "intermediate_size": 40, "num_hidden_layers": 3}
        sizes |= {"num_attention_heads": 2, "patch_size": 4}
        clip = transformers.CLIPVisionConfig(**sizes, image_size=12, projection_dim=8, hidden_act="gelu")
        parts["image_encoder"] = filled(transformers.CLIPVisionModelWithProjection(clip))
        parts["image_processor"] = transformers.CLIPImageProcessor(size=12, crop_size=12)
    parts["transformer"] = filled(diffusers.WanTransformer3DModel(**fields))
    if kind == "experts":
        parts |= {"transformer_2": filled(diffusers.WanTransformer3DModel(**fields), 1), "boundary_ratio": 0.8}
    if kind in ("t2v", "ti2v"):
        return diffusers.WanPipeline(**parts, expand_timesteps=kind == "ti2v")
    return diffusers.WanImageToVideoPipeline(**parts)


def saved(kind, folder):
    pipeline = build(kind)
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    assert json.loads((folder / "model_index.json").read_text())["_class_name"].startswith("Wan")
    return pipeline


def frames_of(pipeline, prompt, latents, **options):
    video = pipeline(prompt=prompt, latents=torch.from_numpy(latents), **options).frames[0]
    return np.round(video * 255).astype(np.uint8)
