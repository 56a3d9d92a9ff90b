"""An objective from outside the package. One frozen base serves as teacher, student and critic.

The student's target lies between the data's and the teacher's. In every other update, a critic imitates the student.
"""

from functools import partial

from mindone_opensora.backend.graph import Graph, to_array
from mindone_opensora.config.section import Section, option
from mindone_opensora.diffusion.loss import DenoisingLoss
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.training.objectives import ObjectiveKind
from mindone_opensora.training.objectives.denoising import Denoising


class TutoringOptions(Section):
    teacher_share: float = option(0.5, "Share of the teacher in the student's target.", ge=0, le=1)
    critic_rate: float = option(1e-4, "The critic's learning rate.", gt=0)


class Tutoring(Denoising):
    def build_network(self, kernel_set, sequence=ALONE):
        network = loading.build_network(self.model.architecture, kernel_set, sequence)
        self.learners = {name: self.adapt(network, kernel_set, switched=True) for name in ("student", "critic")}
        return network, self.learners["student"]

    def switch_to(self, chosen):
        for name, adapters in self.learners.items():
            adapters.switch(name == chosen)

    def inputs(self, learner, tutor, share, update, prepared):
        self.switch_to(tutor)
        prediction = to_array(self.forward(prepared))
        self.switch_to(learner)
        return prepared | {"target": share * prediction + (1 - share) * prepared["target"]}

    def build(self, shapes, dynamic, sequence):
        networks, options = super().build(shapes, dynamic, sequence), self.config.tutoring
        denoiser = partial(self.model.denoiser, self.network, shapes[0][1:], sampling=False)
        self.forward = Graph(forward := denoiser(), forward.fields, dynamic)
        plain = networks.trained["denoiser"]
        student = plain._replace(inputs_for=partial(self.inputs, "student", "teacher", options.teacher_share))
        critic = plain._replace(
            loss=DenoisingLoss(denoiser()),
            network=self.learners["critic"],
            start=loading.random_weights(self.learners["critic"], self.seed + 1),
            is_due=lambda update: update % 2 == 0,
            inputs_for=partial(self.inputs, "critic", "student", 1),
            optimizer={"start_learning_rate": options.critic_rate},
            averaged=False,
        )
        return networks._replace(trained={"denoiser": student, "critic": critic})

    def validation_inputs(self, batch, rng, levels):
        self.switch_to("student")
        return super().validation_inputs(batch, rng, levels)

    def write_previews(self, folder, write):
        self.switch_to("student")
        super().write_previews(folder, write)


KIND = ObjectiveKind(f"{__name__}:Tutoring", TutoringOptions)
