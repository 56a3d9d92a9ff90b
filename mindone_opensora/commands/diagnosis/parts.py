"""Runs each part of a training job on made-up inputs. The card and the CPU run the same code on the same weights."""

import dataclasses
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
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
from mindone_opensora.commands.recipes import open_diffusion_recipe, open_recipe
from mindone_opensora.commands.train import has_dynamic_shapes
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.encoders import RANDOM_PREFIX
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling.diffusion import DiffusionModel, SampleSettings, Stages, latent_field, sample_fields
from mindone_opensora.modeling.encoders import FrozenEncoder
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import Kept
from mindone_opensora.training.objectives.denoising import DiffusionRecipe
from mindone_opensora.training.objectives.objective import Objective
from mindone_opensora.training.recomputation import recompute_blocks
from mindone_opensora.training.schedule import LossScale
from mindone_opensora.training.synthetic import synthetic_batch, synthetic_captions
from mindone_opensora.weights.store import Weights

_ENCODED_CLIP, _TRAINED_CLIP = (1, 9, 64, 64), (1, 5, 64, 64)
_CAPTION = "A red fox trots through fresh snow at dawn, and the camera follows it between the birches."
# About T5-XXL's. Much shorter tokens would drown in the biases, and their keys would differ by little but rounding.
_EMBEDDING_LENGTH = 12.8
_LATE_STEP = 10**9  # by which every objective has begun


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
    return [rows * (_EMBEDDING_LENGTH * rows.shape[1] ** -0.5) for rows in synthetic_captions(model, 1, tokens)]


def _source(encoder: FrozenEncoder) -> Source:
    return Source(encoder.title, None if encoder.is_random else encoder.source)


def load_without_zeros(network: nn.Cell, weights: Weights) -> None:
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


class _ProjectedText(nn.Cell):
    def __init__(self, stages: Stages) -> None:
        super().__init__(auto_prefix=False)
        self.stages = stages

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.stages.project_text(*inputs)


class Part(ABC):
    """Making one opens its weights, and computes nothing."""

    precision: str
    sources: list[Source]
    size: str  # of what it runs on

    @abstractmethod
    def run(self) -> Results: ...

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

    def prepare(self, objectives: dict[str, Objective]) -> None:
        for objective in objectives.values():
            if objective.base:
                load_without_zeros(objective.network.base, objective.base)
            load_without_zeros(objective.network, objective.start)
            if mode := self.config.run.use_recompute:
                keeps = mode != "full" and device.current() == "Ascend"
                recompute_blocks(objective.network.units(), Kept(attention=float(keeps)))

    def gradients(self, objective: Objective, inputs: Batch, prefix: str = "") -> Results:
        """An overflow lowers the loss scale, as in the job."""
        trained = {name: each for name, each in named_parameters(objective.network).items() if each.requires_grad}
        if prefix not in self._graphs:
            fields = (Field("loss_scale", "float32", ()), *objective.inputs)
            cell = _Gradients(objective.loss, ParameterTuple(trained.values()))
            self._graphs[prefix] = Graph(cell, fields, self.dynamic)
        graph = self._graphs[prefix]
        turns = (objective.inputs_for_step(step) for step in (_LATE_STEP, _LATE_STEP + 1))
        inputs = inputs | next(own for own in turns if own is not None)
        scale = LossScale.from_config(self.config.optimizer, self.precision == "fp16")
        for _ in range(self.config.optimizer.max_skipped_updates):
            found = [to_array(each) / scale.value for each in graph(inputs | {"loss_scale": np.array(scale.value)})]
            if scale.factor == 1 or all(np.isfinite(each).all() for each in found):
                break
            scale.observe(finite=False)
        return dict(zip([f"{prefix}loss", *(GRADIENT + prefix + name for name in trained)], found, strict=True))


class Block(_Trained):
    """The denoiser with its first block alone: its prediction, its loss and every trained parameter's gradient."""

    def __init__(self, config: DiffusionConfig, recipe: DiffusionRecipe, shape: BatchShape) -> None:
        super().__init__(config)
        self.recipe, self.shape = recipe, shape
        model, weights = recipe.model, recipe.start.weights
        sizes = model.activations(self.shape, 1, recipe.lora)
        self.size = f"{sizes.tokens:,} tokens of width {sizes.width:,}" + ", with a LoRA" * recipe.start.adapts
        self.sources = [Source("denoiser", weights.origin if weights else None)]
        if model.encodes_start_images:
            self.sources.append(_source(model.vae))

    @classmethod
    def of(cls, config: DiffusionConfig) -> "Block":
        """With the job's own weights, on as many tokens as the CPU can follow."""
        recipe = open_diffusion_recipe(config)
        job.keep_one_block(recipe)
        return cls(config, recipe, job.block_shape(recipe.model, job.largest_clip(config)))

    def _inputs(self) -> Batch:
        model, rng = self.recipe.model, np.random.default_rng(0)
        blank = synthetic_batch(self.recipe, self.shape, with_vae=False)
        assert blank.moments is not None
        batch = dataclasses.replace(
            blank,
            moments=rng.standard_normal(blank.moments.shape, np.float32),
            text=made_up_texts(model),
            conditions={name: rng.standard_normal(x.shape, np.float32) for name, x in (blank.conditions or {}).items()},
            start_images=None if blank.start_images is None else made_up_pixels(self.shape._replace(frames=1)),
        )
        return model.validation_inputs(self.recipe.prepare(batch, rng), 0.5, self.shape[1:])

    def _prediction(self, inputs: Batch) -> np.ndarray:
        model = self.recipe.model
        stages = model.stages(self.recipe.denoiser, SampleSettings(*self.shape[1:]))
        if stages.text_inputs:
            inputs = inputs | {"text": Graph(_ProjectedText(stages), stages.text_inputs, dynamic=False)(inputs)}
        fields = (latent_field("latents", model.architecture), *sample_fields("timestep"), *stages.inputs)
        return to_array(Graph(stages, fields, dynamic=False)(inputs))

    def run(self) -> Results:
        objectives = self.recipe.build([self.shape], self.dynamic, ALONE)
        self.prepare(objectives)
        inputs, (objective,) = self._inputs(), objectives.values()
        return self.gradients(objective, inputs) | {"prediction": self._prediction(inputs)}


class Objectives(_Trained):
    """For a family that trains on pixels: each objective's loss, and every trained parameter's gradient."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.recipe, self.shape = open_recipe(config), _clip(config, _TRAINED_CLIP)
        self.size, settings = "x".join(map(str, self.shape[1:])), job.settings_of(config)
        self.sources = [Source("VAE", settings.get("pretrained_model_path"))]
        if settings.get("perceptual_loss_weight"):
            vgg = settings["vgg_checkpoint"]
            self.sources.append(Source("LPIPS", None if vgg.startswith(RANDOM_PREFIX) else vgg))
        if settings.get("disc_start") is not None:
            self.sources.append(Source("discriminator", settings["disc_checkpoint"]))

    @cached_property
    def objectives(self) -> dict[str, Objective]:
        objectives = self.recipe.build([self.shape], self.dynamic, ALONE)
        self.prepare(objectives)
        return objectives

    def sensitive_parameters(self) -> list[Parameter]:
        return [parameter for objective in self.objectives.values() for parameter in objective.loss.get_parameters()]

    def run(self) -> Results:
        objectives = self.objectives  # first, since building fits the recipe to the shape
        batch = dataclasses.replace(synthetic_batch(self.recipe, self.shape, True), pixels=made_up_pixels(self.shape))
        # A recipe may cut a batch short at random.
        draws = (self.recipe.prepare(batch, np.random.default_rng(seed)) for seed in range(8))
        inputs = max(draws, key=lambda drawn: sum(map(np.size, drawn.values())))
        results: Results = {}
        for name, objective in objectives.items():
            results |= self.gradients(objective, inputs, f"{name}: ")
        return results


class Text(Part):
    def __init__(self, config: DiffusionConfig) -> None:
        self.text = text = open_diffusion_recipe(config).model.text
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
        self.vae = vae = open_diffusion_recipe(config).model.vae
        helpers = [each for each in vars(vae).values() if isinstance(each, FrozenEncoder)]
        for helper in helpers:
            job.keep_first_layers(helper)
        self.shape = _clip(config, _ENCODED_CLIP)
        self.precision, self.sources = kernels.resolve_precision(vae.precision), list(map(_source, (vae, *helpers)))
        self.size = "x".join(map(str, self.shape[1:]))

    def sensitive_parameters(self) -> list[Parameter]:
        return self.vae.loaded_parameters()

    def run(self) -> Results:
        pixels = made_up_pixels(self.shape)
        latents = self.vae.encode(pixels[0])
        drawn = np.random.default_rng(0).standard_normal(latents.shape, np.float32)  # free of the encoder's errors
        results = {"latents": latents, "decoded video": self.vae.decode(drawn, self.shape.frames) / 127.5 - 1}
        return results | self.vae.conditions(pixels)


def parts_of(config: TrainConfig) -> dict[str, Callable[[], Part]]:
    if isinstance(config, DiffusionConfig):
        return {"text encoder": partial(Text, config), "VAE": partial(Vae, config), "block": partial(Block.of, config)}
    return {"trained networks": partial(Objectives, config)}
