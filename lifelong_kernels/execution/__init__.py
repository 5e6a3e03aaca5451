"""Runs a user's model with no side effect: it reads batches, predicts and generates text.

This package alone protects the model's state. Every forward pass of the library goes through
`sandbox.sandboxed`, which undoes whatever the pass wrote to the model. The names below are all that
`budget` and `huggingface` use.
"""

from . import placement, trees
from .dependence import unreached_params
from .generation import generated_batches, list_prompts
from .packing import IGNORED
from .predictions import Prediction
from .randomness import seeded
from .readers import Forward, causal_lm, config_value
from .sandbox import predicting
from .variance import OutputVariance
