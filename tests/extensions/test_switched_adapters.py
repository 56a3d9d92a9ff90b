"""Gates work inside blocks that share one graph and are recomputed, and switching them compiles nothing."""

import numpy as np
import pytest
from mindspore.common import api

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.commands.diagnosis.parts import load_without_zeros
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.diffusion.loss import DenoisingLoss
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.planning.setup import NOTHING
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.step import TrainStep, whole_reader

SHAPE = BatchShape(1, 5, 32, 32)


class TwoSets(Denoising):
    def build_network(self, kernel_set, sequence=ALONE):
        network = loading.build_network(self.model.architecture, kernel_set, sequence)
        self.first, self.second = (self.adapt(network, kernel_set, switched=True) for _ in range(2))
        return network, self.first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan/tiny-t2v", pytest.param("opensora-v1-2/tiny", marks=pytest.mark.long)])
def test_one_graph_serves_every_choice_of_adapters(name, graph_mode, monkeypatch):
    layers = [*read_layers(name), Layer("The test", {"lora_rank": 2})]
    config = resolve_training(layers)
    objective = TwoSets(config)
    networks = objective.build([SHAPE], False, ALONE)
    trained, ((base, weights),) = networks.trained["denoiser"], networks.frozen
    load_without_zeros(base, weights)
    step = TrainStep(trained, config.optimizer, config.parallel, ALONE, kept=NOTHING, dynamic=False)
    step.load({"weights": whole_reader(trained.start)})
    for seed, adapters in enumerate((objective.first, objective.second)):
        load_without_zeros(adapters, loading.random_weights(adapters, seed))
    inputs = objective.prepare(objective.blank_batch(SHAPE, with_vae=False), np.random.default_rng(0))

    compiled, compile_graph = [], api._CellGraphExecutor.compile

    def counting(*arguments, **options):
        phase, is_new = compile_graph(*arguments, **options)
        compiled.append(is_new)
        return phase, is_new

    monkeypatch.setattr(api._CellGraphExecutor, "compile", counting)

    def loss_and_gradient(first, second):
        objective.first.switch(first)
        objective.second.switch(second)
        loss, _, *gradients = step._gradients({**inputs, "loss_scale": np.ones(())})
        return float(to_array(loss)), sum(float(np.abs(to_array(each)).sum()) for each in gradients)

    found = {choice: loss_and_gradient(*choice) for choice in [(1, 1), (1, 0), (0, 1), (0, 0)]}
    assert len({loss for loss, _ in found.values()}) == 4 and loss_and_gradient(1, 1) == found[1, 1]
    assert [gradient > 0 for _, gradient in found.values()] == [True, True, False, False]
    assert sum(compiled) == 1

    plain = loading.build_network(objective.model.architecture, kernels.PORTABLE)
    load_without_zeros(plain, weights)
    loss = DenoisingLoss(objective.model.denoiser(plain, SHAPE[1:], sampling=False))
    assert float(to_array(Graph(loss, loss.inputs, False)(inputs)[0])) == pytest.approx(found[0, 0][0], rel=1e-5)
