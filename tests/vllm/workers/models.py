"""The models that are timed, and their loads. Run as a module it writes one: DEVICE NAME FOLDER."""

import sys
from dataclasses import dataclass
from pathlib import Path

from disagg.bench.serving.load import AT_ONCE, Load
from tests.vllm.bench.cases import CASES, save_random
from tests.vllm.models import MODELS as SMALL_MODELS

LONG = {"vocab_size": 32768, "max_position_embeddings": 17408}
# The first 13 layers of Nemotron-3-Nano.
MOE = {"model_type": "nemotron_h", "hybrid_override_pattern": "MEMEM*EMEMEM*", "hidden_size": 2688}
MOE |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 1856}
MOE |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4}
MOE |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
MOE |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
MOE |= {"mamba_ssm_cache_dtype": "float32"}


@dataclass(frozen=True)
class Model:
    """Its sizes are in GiB."""

    config: dict
    weights: float
    pool: float
    """Each of our workers'."""
    single_cache: float
    """The single vLLM server's, which holds all of the mixed load at once."""
    pair_cache: float
    """Each vLLM server's in a pair. A hybrid does not start with fewer blocks than a batch has requests."""


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for `clients`."""

    clients: int
    short: int
    medium: int
    long: int
    mixed: tuple
    answer: int
    long_answer: int
    """Of those that run beside a hand-over. All of them must fit in our pool together with the long prompt."""

    @property
    def longest_request(self):
        return max(self.mixed[1] + self.answer, self.short + self.long_answer)

    def alone(self, tokens, answer=None):
        return Load(AT_ONCE, 1, tokens, answer or self.answer)

    def loads(self):
        shortest, longest = self.mixed
        # With this seed the mix comes near both ends of its range, and its mean is the distribution's.
        mix = Load(AT_ONCE, self.clients, shortest, self.answer, longest, seed=3)
        batches = [Load(AT_ONCE, self.clients, tokens, self.answer) for tokens in (self.short, self.medium)]
        return [self.alone(self.short), self.alone(self.long), *batches, mix]


MODELS = {
    "cuda": {
        "dense": Model(
            CASES["cuda"]["dense-3.7b"].config | LONG, weights=7, pool=5.5, single_cache=5.5, pair_cache=1.2
        ),
        "moe": Model(MOE | LONG, weights=12.9, pool=2, single_cache=1.5, pair_cache=0.6),
    },
    "cpu": {
        "dense": Model(SMALL_MODELS["llama"], weights=0, pool=0.25, single_cache=0.25, pair_cache=0.25),
        "hybrid": Model(CASES["cpu"]["quarter-nano"].config, weights=0, pool=0.5, single_cache=1, pair_cache=1),
    },
}
SIZES = {
    "cuda": Sizes(clients=32, short=128, medium=1024, long=8192, mixed=(100, 16000), answer=64, long_answer=1700),
    "cpu": Sizes(clients=3, short=16, medium=32, long=128, mixed=(10, 200), answer=4, long_answer=1700),
}


def write(device, name, folder):
    """The folder appears whole, or not at all."""
    save_random(MODELS[device][name].config, Path(f"{folder}.partial"), device).rename(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
