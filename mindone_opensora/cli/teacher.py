"""The flags of `distill` that name its teacher. They are those with which `sample` names a model."""

from collections.abc import Sequence

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.waiting import doing
from mindone_opensora.cli.flags import Complete, Parser, add_option, flag_value
from mindone_opensora.config.load import COMMAND_LINE, Layer, resolve
from mindone_opensora.config.sampling import SampleConfig, SamplingConfig

_NAMES = ("ckpt_path", "ckpt_path_2", "lora_path", "lora_strength", "lora_path_2", "lora_strength_2")
_OF_TRAINING = ("--pretrained_model_path", "--base_lora_", "--base_weights", "--dit")


def asks_for_help(arguments: Sequence[str]) -> bool:
    return any(word == "-h" or word.startswith("--help") for word in arguments)


def _teacher_in(parser: Parser, arguments: Sequence[str]) -> SamplingConfig | None:
    """Add those flags to the parser, and read them ahead of the others, since the teacher decides which there are."""
    early, fields = Parser("distill", add_help=False), SamplingConfig.model_fields
    for name in _NAMES:
        for each in (early, parser):
            add_option(each, name, fields[name].annotation, str(fields[name].description))
    add_option(early, "model_path", str, "")  # which may supply the other expert
    values = vars(early.parse_known_args(arguments)[0])
    if asks_for_help(arguments):
        return None
    if "ckpt_path" not in values:
        if named := values.keys() & set(_NAMES):
            raise UserError(f"{min(named)} is set, and there is no ckpt_path.", "Name the model in --ckpt_path.")
        return None
    for flag in (word.partition("=")[0] for word in arguments):
        if flag.startswith(_OF_TRAINING):
            raise UserError(
                f"{flag} would replace a part of the teacher.", "Name it with ckpt_path and lora_path alone."
            )
    flags = {name: flag_value(name, fields[name].annotation, value) for name, value in values.items()}
    return resolve(SampleConfig, [Layer(COMMAND_LINE, flags)]).sampling


def with_any_teacher(parser: Parser, arguments: Sequence[str], otherwise: Complete = list) -> Complete:
    """Return what adds the teacher's settings to a config's, if the arguments name one."""
    teacher = _teacher_in(parser, arguments)

    def complete(given: list[Layer]) -> list[Layer]:
        if teacher is None:
            return otherwise(given)
        with doing("Loading MindSpore"):
            from mindone_opensora.commands.teacher import with_teacher

        return with_teacher(teacher, given)

    return complete
