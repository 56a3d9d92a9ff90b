"""An objective of one layer, which compiles in a moment, for the tests that are about the loop and not the network.

As a script it is the command line with that objective.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from mindspore import nn

from mindone_opensora.backend.graph import Field
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.cli.main import main
from mindone_opensora.commands import train
from mindone_opensora.layers.linear import Linear
from mindone_opensora.modeling.loading import random_weights
from mindone_opensora.training import build
from mindone_opensora.training.objectives.objective import Networks, Objective, Trained

WIDTH = 385  # so that two ranks do not divide the weight


class Loss(nn.Cell):
    def __init__(self, layer):
        super().__init__(auto_prefix=False)
        self.layer = layer

    def construct(self, latents):
        result = self.layer(latents)
        loss = (result * result).mean()
        return loss, loss.reshape(1)


class OneLayer(Objective):
    def __init__(self, config, resumed):
        self.seed = config.run.seed

    def check_settings(self, dataset, shapes):
        """It has no settings of its own."""

    def check_inputs(self, dataset):
        """It has no encoder to check."""

    def build(self, shapes, dynamic, sequence):
        layer, inputs = Linear(WIDTH, WIDTH, PORTABLE), (Field("latents", "float32", (2, WIDTH)),)
        return Networks({"denoiser": Trained(Loss(layer), inputs, layer, random_weights(layer, self.seed), {})})

    def prepare(self, batch, rng):
        return {"latents": rng.standard_normal((2, WIDTH), np.float32) + np.float32(sum(batch.clips) / 100)}

    def validation_inputs(self, batch, rng, levels):
        return [self.prepare(batch, rng)]

    def memory(self, shapes):
        raise NotImplementedError


@contextmanager
def one_layer_objective():
    """Its input has one shape, so on a card there is no costliest bucket to try first."""
    with patch.object(build, "open_objective", OneLayer), patch.object(train, "costliest_in_use", lambda _: None):
        yield


if __name__ == "__main__":
    with one_layer_objective():
        raise SystemExit(main())
