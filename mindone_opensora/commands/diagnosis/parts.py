"""Runs each part of a training job on made-up inputs. The card and the CPU run the same code on the same weights."""

import dataclasses
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from mindone_opensora.backend import device, kernels
from mindone_opensora.backend.graph import Batch, Field, Graph, from_array, to_array, to_device
from mindone_opensora.backend.kernels.checks import Results
from mindone_opensora.base.rng import generator
from mindone_opensora.commands.diagnosis import job
from mindone_opensora.commands.diagnosis.distances import GRADIENT
from mindone_opensora.commands.diagnosis.report import Source
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.config.load import flat_settings
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.layers.parameter import ParameterSet, named_parameters
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import Kept
from mindone_opensora.sampling.sampler import Guided, SamplingGraphs
from mindone_opensora.training.build import has_dynamic_shapes
from mindone_opensora.training.cached import encode_conditions
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.embeddings import made_up_captions
from mindone_opensora.training.objectives.objective import Networks, Trained, open_objective
from mindone_opensora.training.recomputation import recompute_blocks
from mindone_opensora.training.schedule import LossScale
from mindone_opensora.weights.store import Weights

_ENCODED_CLIP, _TRAINED_CLIP = (1, 9, 64, 64), (1, 5, 64, 64)
_CAPTION = "A red fox trots through fresh snow at dawn, and the camera follows it between the birches."
# About T5-XXL's. Much shorter tokens would drown in the biases, and their keys would differ by little but rounding.
_EMBEDDING_LENGTH = 12.8
_DECODED = "decoded video"
_LATE_STEP = 10**9  # by which every network has begun


def _clip(config: TrainConfig, most: tuple[int, ...]) -> BatchShape:
    return BatchShape(*map(min, job.largest_clip(config), most))


def made_up_pixels(shape: BatchShape) -> np.ndarray:
    """Coloured waves that move, with a little grain."""
    _, time, row, column, colour = np.indices((*shape, 3))
    waves = 60 * np.sin(row / 7 + time / 3 + 2 * colour) + 45 * np.cos(column / (4 + colour) - time / 2)
    return (128 + waves + np.random.default_rng(0).uniform(-8, 8, waves.shape)).astype(np.uint8)


def made_up_texts(model: DiffusionModel) -> list[np.ndarray]:
    """One embedding, which leaves room for padding if the model masks that."""
    most = model.architecture.model_max_length
    tokens = most if model.text.settings.get("attends_to_padding") else max(3 * most // 4, 1)
    return [rows * (_EMBEDDING_LENGTH * rows.shape[1] ** -0.5) for rows in made_up_captions(model, 1, tokens)]


def _source(encoder: FrozenEncoder) -> Source:
    return Source(encoder.title, None if encoder.is_random else encoder.source)


def load_without_zeros(network: ParameterSet, weights: Weights) -> None:
    """New layers and adapters begin as zeros, which would hide the gradients of whatever comes before them."""
    for name, parameter in named_parameters(network).items():
        values = weights.read(name)
        if not values.any():
            spread = 0.5 * values[0].size ** -0.5 if values.ndim > 1 else 0.02
            values = generator(0, "weights", zlib.crc32(name.encode())).normal(0, spread, values.shape)
        parameter.set_data(to_device(from_array(values, parameter.dtype)))


class _Gradients(nn.Cell):
    def __init__(self, loss: nn.Cell, trained: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.loss = loss
        self.differentiate = ops.value_and_grad(self.scaled, None, trained)

    def scaled(self, scale: Tensor, *inputs: Tensor) -> Tensor:
        return self.loss(*inputs)[0] * scale

    def construct(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        loss, gradients = self.differentiate(*inputs)
        return (loss,) + gradients


class Part(ABC):
    """Making one opens its weights, and computes nothing."""

    precision: str
    sources: list[Source]
    size: str  # of what it runs on

    @abstractmethod
    def run(self) -> Results: ...

    def summary(self) -> str:
        return f"{self.size}, in {self.precision}"

    def precision_of(self, result: str) -> str:
        return self.precision

    def sensitive_parameters(self) -> list[Parameter]:
        """Its weights, if rounding alone can move its results beyond the usual limits, as with SDXL's VAE."""
        return []

    def run_rounded(self, precision: str) -> Results:
        """After `run` on the CPU, run again with weights as coarse as a card's, whose fp32 filters keep 11 bits."""
        parameters, steps = self.sensitive_parameters(), 2.0 ** (8 if precision == "bf16" else 11)
        for parameter in parameters:
            mantissas, exponents = np.frexp(to_array(parameter))
            parameter.set_data(from_array(np.ldexp(np.round(mantissas * steps) / steps, exponents), parameter.dtype))
        return self.run() if parameters else {}


class _Trained(Part):
    def __init__(self, config: TrainConfig) -> None:
        self.config, self.precision = config, kernels.resolve_precision(config.runtime.dtype)
        self.dynamic = has_dynamic_shapes(config, job.job_shapes(config))
        self._graphs: dict[str, Graph] = {}

    def prepare(self, networks: Networks) -> Mapping[str, Trained]:
        for network, weights in networks.frozen:
            load_without_zeros(network, weights)
        for trained in networks.trained.values():
            load_without_zeros(trained.network, trained.start)
            if mode := self.config.run.use_recompute:
                keeps = mode != "full" and device.current() == "Ascend"
                recompute_blocks(trained.network.units(), Kept(attention=float(keeps)))
        return networks.trained

    def gradients(self, own: Trained, inputs: Batch, prefix: str = "") -> Results:
        """An overflow lowers the loss scale, as in the job."""
        trained = {name: each for name, each in named_parameters(own.network).items() if each.requires_grad}
        if prefix not in self._graphs:
            fields = (Field("loss_scale", "float32", ()), *own.inputs)
            cell = _Gradients(own.loss, ParameterTuple(trained.values()))
            self._graphs[prefix] = Graph(cell, fields, self.dynamic)
        graph = self._graphs[prefix]
        inputs = own.inputs_for(next(filter(own.is_due, (_LATE_STEP, _LATE_STEP + 1))), inputs)
        scale = LossScale.from_config(self.config.optimizer, self.precision == "fp16")
        for _ in range(self.config.optimizer.max_skipped_updates):
            found = [to_array(each) / scale.value for each in graph(inputs | {"loss_scale": np.array(scale.value)})]
            if scale.factor == 1 or all(np.isfinite(each).all() for each in found):
                break
            scale.observe(finite=False)
        return dict(zip([f"{prefix}loss", *(GRADIENT + prefix + name for name in trained)], found, strict=True))


class Block(_Trained):
    """The denoiser with its first block alone: its prediction, its loss and every trained parameter's gradient."""

    def __init__(self, config: DiffusionConfig, objective: Denoising, shape: BatchShape) -> None:
        super().__init__(config)
        self.objective, self.shape = objective, shape
        model, weights = objective.model, objective.start.weights
        sizes = model.activations(self.shape, 1, objective.lora)
        self.size = f"{sizes.tokens:,} tokens of width {sizes.width:,}" + (
            ", with a LoRA" if objective.start.adapts else ""
        )
        self.sources = [Source("denoiser", weights.origin if weights else None)]
        if any(condition.runs_the_vae for condition in model.conditions):
            self.sources.append(_source(model.vae))

    @classmethod
    def of(cls, config: DiffusionConfig) -> "Block":
        """With the job's own weights, on as many tokens as the CPU can follow."""
        objective = Denoising(config)
        job.keep_one_block(objective)
        return cls(config, objective, job.block_shape(objective.model, job.largest_clip(config)))

    def _inputs(self) -> Batch:
        model, rng = self.objective.model, np.random.default_rng(0)
        blank = self.objective.blank_batch(self.shape, with_vae=False, pixels_of=made_up_pixels)
        assert blank.moments is not None
        moments, conditions = rng.standard_normal(blank.moments.shape, np.float32), dict(blank.conditions)
        for condition in model.conditions:
            shapes = condition.encoded_shapes(self.shape)
            conditions |= {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        batch = dataclasses.replace(blank, moments=moments, text=made_up_texts(model), conditions=conditions)
        return self.objective.at_level(self.objective.draw(batch, rng, held_out=True), 0.5, self.shape[1:])

    def _prediction(self, inputs: Batch) -> np.ndarray:
        denoiser = self.objective.model.denoiser(self.objective.network, self.shape[1:], sampling=True)
        predict = Guided(SamplingGraphs(denoiser, dynamic=False), inputs, None, weight_at=float)
        return predict(inputs["latents"], inputs["timestep"], inputs["x_mask"])

    def run(self) -> Results:
        (trained,) = self.prepare(self.objective.build([self.shape], self.dynamic, ALONE)).values()
        inputs = self._inputs()
        return self.gradients(trained, inputs) | {"prediction": self._prediction(inputs)}


class PixelNetworks(_Trained):
    """For a family that trains on pixels: each network's loss, and every trained parameter's gradient."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.objective, self.shape = open_objective(config), _clip(config, _TRAINED_CLIP)
        self.size, settings = "x".join(map(str, self.shape[1:])), flat_settings(config)
        self.sources = [Source("VAE", settings.get("pretrained_model_path"))]
        if settings.get("perceptual_loss_weight"):
            vgg = settings["vgg_checkpoint"]
            self.sources.append(Source("LPIPS", None if vgg.startswith(RANDOM_PREFIX) else vgg))
        if settings.get("disc_start") is not None:
            self.sources.append(Source("discriminator", settings["disc_checkpoint"]))

    @cached_property
    def trained(self) -> Mapping[str, Trained]:
        return self.prepare(self.objective.build([self.shape], self.dynamic, ALONE))

    def sensitive_parameters(self) -> list[Parameter]:
        return [parameter for each in self.trained.values() for parameter in each.loss.get_parameters()]

    def run(self) -> Results:
        trained = self.trained  # first, since building fits the objective to the shape
        batch = dataclasses.replace(self.objective.blank_batch(self.shape, True), pixels=made_up_pixels(self.shape))
        # An objective may cut a batch short at random.
        draws = (self.objective.prepare(batch, np.random.default_rng(seed)) for seed in range(8))
        inputs = max(draws, key=lambda drawn: sum(map(np.size, drawn.values())))
        results: Results = {}
        for name, each in trained.items():
            results |= self.gradients(each, inputs, f"{name}: ")
        return results


class Text(Part):
    def __init__(self, config: DiffusionConfig) -> None:
        self.text = text = Denoising(config).model.text
        assert isinstance(text, TextEncoder)
        self.captions = [_CAPTION, " ".join([_CAPTION] * max(text.max_tokens // 32, 1))]
        job.keep_first_layers(text)
        job.keep_tokens_of(text, self.captions)
        self.precision, self.sources = kernels.resolve_precision(text.precision), [_source(text)]
        self.size = f"{text.architecture.num_layers} layers of width {text.architecture.d_model:,}"

    def run(self) -> Results:
        embeddings = np.concatenate(self.text.embed(self.captions))
        self.text.release()
        return {"embeddings": embeddings}


class Vae(Part):
    """The whole VAE in both directions, and what else the denoiser takes from a clip, such as CLIP's tokens."""

    def __init__(self, config: DiffusionConfig) -> None:
        self.model = Denoising(config).model
        self.vae, (vae, *helpers) = self.model.vae, self.model.video_encoders()
        for helper in helpers:
            job.keep_first_layers(helper)
        self.shape = _clip(config, _ENCODED_CLIP)
        self.precision = kernels.resolve_precision(self.vae.precision)
        self.sources = list(map(_source, (vae, *helpers)))
        self.size = "x".join(map(str, self.shape[1:]))

    def sensitive_parameters(self) -> list[Parameter]:
        return self.vae.loaded_parameters()

    def precision_of(self, result: str) -> str:
        return kernels.resolve_precision(self.vae.decoding_precision) if result == _DECODED else self.precision

    def summary(self) -> str:
        decoding = self.precision_of(_DECODED)
        return super().summary() + ("" if decoding == self.precision else f", decoding in {decoding}")

    def run(self) -> Results:
        pixels = made_up_pixels(self.shape)
        latents = self.vae.encode(pixels[0])
        drawn = np.random.default_rng(0).standard_normal(latents.shape, np.float32)  # free of the encoder's errors
        results = {"latents": latents, _DECODED: self.vae.decode(drawn, self.shape.frames) / 127.5 - 1}
        media = {"pixels": pixels}
        for condition in self.model.conditions:
            media |= condition.made_up_companions(self.shape, made_up_pixels)
        return results | encode_conditions(self.model, media)


def parts_of(config: TrainConfig) -> dict[str, Callable[[], Part]]:
    if isinstance(config, DiffusionConfig):
        return {"text encoder": partial(Text, config), "VAE": partial(Vae, config), "block": partial(Block.of, config)}
    return {"trained networks": partial(PixelNetworks, config)}
