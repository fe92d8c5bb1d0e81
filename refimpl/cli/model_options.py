"""The options that choose a command's model and its starting weights."""

import click

from refimpl import zoo
from refimpl.cli.groups import option_group
from refimpl.cli.paths import Input
from refimpl.files.models import LAYOUTS
from refimpl.problem import ModelOptions

model_options = option_group(
    "model",
    ModelOptions,
    click.option(
        "--model",
        metavar="NAME|FILE",
        type=Input(names=zoo.MODELS),
        help=f"{', '.join(zoo.MODELS)}, or a Keras file. By default cnn for images, "
        "shakespeare_lstm for tokens, else mlp. "
        "The loss follows from the last layer and the labels.",
    ),
    click.option("--weights", metavar="FILE", type=Input(), help="Start from these weights."),
    click.option(
        "--layout", type=click.Choice(LAYOUTS), default="keras", help="The weight file's layout."
    ),
    click.option("--dtype", type=click.Choice(["float32", "float64"])),
)
