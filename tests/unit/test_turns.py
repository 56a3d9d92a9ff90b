"""Networks that take turns in the loop."""

import numpy as np
import pytest
from mindspore import nn, ops

from mindone_opensora.backend.graph import Field
from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.layers.linear import Linear
from mindone_opensora.modeling.loading import random_weights
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE, Topology
from mindone_opensora.training.agreement import SkippedClips
from mindone_opensora.training.build import build_steps
from mindone_opensora.training.lookahead import Lookahead
from mindone_opensora.training.loop import Progress, Trainer
from mindone_opensora.training.objectives.objective import Networks, Trained
from tests.distributed.one_layer import OneLayer


class Square(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer = Linear(2, 1, PORTABLE)

    def construct(self, x):
        return ops.square(self.layer(x)).sum(), x[0]


class OneFails(OneLayer):
    def build(self, *_):
        def trained(parity, value):
            cell, own = Square(), {"x": np.full((1, 2), value)}
            fields, start = (Field("x", "float32", (1, 2)),), random_weights(cell, 0)
            return Trained(
                cell, fields, cell, start, {}, is_due=lambda update: update % 2 == parity, inputs_for=lambda *_: own
            )

        return Networks({"sound": trained(0, 1.0), "failing": trained(1, np.inf)})


@pytest.mark.slow
@pytest.mark.usefixtures("graph_mode")
def test_a_sound_network_does_not_hide_one_that_is_never_finite(tmp_path):
    config, shape = (
        TrainConfig(optimizer={"max_skipped_updates": 3, "start_learning_rate": 0.1}),
        BatchShape(1, 1, 1, 1),
    )
    objective = OneFails(config, None)
    steps = build_steps(config, objective, [shape], Topology(), None)
    trainer = Trainer(
        config=config,
        output=tmp_path,
        objective=objective,
        steps=steps,
        dataset=None,
        batcher=None,
        validation=None,
        topology=Topology(),
        exchange=Exchange(ALONE),
        progress=Progress(9),
    )
    skipped = SkippedClips(tmp_path, Exchange(ALONE))
    with pytest.raises(UserError, match="not finite in 3 updates"):
        for trainer.progress.step in range(9):
            trainer.limit_skips(
                trainer.train_once(Lookahead(objective, iter([objective.blank_batch(shape, False)]), 0), skipped)
            )
    assert (trainer.progress.step, steps["sound"].updates, steps["failing"].updates) == (4, 2, 0)
