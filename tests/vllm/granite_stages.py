"""Lets vLLM run Granite in stages. By itself it fails on another stage's weights, and then on its layers."""

from vllm.model_executor.models.granitemoehybrid import GraniteMoeHybridModel
from vllm.model_executor.models.utils import PPMissingLayer, is_pp_missing_parameter

load_weights = GraniteMoeHybridModel.load_weights


def load_own_weights(model, weights):
    return load_weights(model, ((name, each) for name, each in weights if not is_pp_missing_parameter(name, model)))


GraniteMoeHybridModel.load_weights = load_own_weights
PPMissingLayer.forward = lambda layer, positions, hidden_states, residual: (hidden_states, residual)


class Loaded:
    """Named as a worker's extension, which is imported before the model is."""
