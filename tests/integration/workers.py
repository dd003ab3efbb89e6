import functools
import os
import random
import uuid
from dataclasses import replace

import torch

from disagg.engine import rank
from disagg.engine.options import Options
from disagg.engine.pair import Pair
from disagg.models import seeded
from disagg.models.source import open_model
from tests.integration import routes
from transceiver import Layout

# Against transformers in fp32. In bf16 the bound is on the median token, since rounding may flip an expert's choice.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.3}


def under_nccl(target, pipe, model, options, seat):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    if seat.backend != "nccl":
        os.environ.update(NCCL_HOSTID=f"rank-{seat.shard.rank}", NCCL_IB_DISABLE="1")
    target(pipe, model, options, replace(seat, backend="nccl"))


class Workers:
    """Starts real workers, and measures how far their answers are from transformers'."""

    def __init__(self, device, dtype, multi_gpu):
        self.device = device.type
        self.dtype, self.tolerance = dtype, TOLERANCES[dtype]
        self.multi_gpu = multi_gpu
        self.reference = functools.cache(seeded.reference)
        self.logprobs = functools.lru_cache(256)(
            lambda folder, *tokens: seeded.logprobs(self.reference(folder), *tokens)
        )

    def start(self, folder, context, generation, target=rank.run, **options):
        return self.pair(folder, context, generation, **options).start(target=self._target(target))

    def start_for_both_routes(self, folder, context, generation, target=rank.run, **options):
        pair = self.pair(folder, context, generation, routes.EitherRoute, **options)
        return pair.start(target=functools.partial(routes.run, self._target(target)))

    def _target(self, target):
        return functools.partial(under_nccl, target) if self.multi_gpu else target

    def pair(self, folder, context, generation, kind=Pair, **options):
        layouts = Layout.parse(context), Layout.parse(generation)
        defaults = {"expected_tokens": (512,) * 8, "max_batch_size": 8, "transfer_timeout": 60}
        model = open_model(str(folder), self.device, self.dtype)
        return kind(model, *layouts, Options(device=self.device, **defaults | options))

    def prompt(self, tokens, seed=0):
        return random.Random(seed).choices(range(211), k=tokens)

    def gap(self, pair, prompt, answer):
        """The largest error in a chosen token's log-probability, or in the choice itself."""
        ids = [token.id for token in answer.tokens]
        expected = self.logprobs(pair.model.folder, tuple(prompt), tuple(ids))
        ours = torch.tensor([token.logprob for token in answer.tokens])
        chosen, best = expected[range(len(ids)), ids], expected.max(-1).values
        errors = torch.maximum((ours - chosen).abs(), (ours - best).abs())
        return float(errors.max() if self.dtype == "float32" else errors.median())

    def verify(self, folder, prompt, choice):
        """Of a greedy answer over HTTP, which was asked for its log-probabilities."""
        best = seeded.logprobs(self.reference(folder), prompt, choice["token_ids"])
        ours = torch.tensor(choice["logprobs"]["token_logprobs"])
        for expected in (best.max(-1).values, best[range(len(ours)), choice["token_ids"]]):
            assert (ours - expected).abs().max() < TOLERANCES["float32"]

    def check(self, pair, prompt, max_tokens=8, salt=None, **options):
        """With no salt, the request shares nothing with any other."""
        answer = pair.wait(pair.submit(prompt, max_tokens, True, salt or str(uuid.uuid4()), **options))
        assert len(answer.tokens) == max_tokens
        assert self.gap(pair, prompt, answer) < self.tolerance
        # Nothing was recomputed: every byte that the generation ranks lacked came over.
        held = sum(
            len(shard.layers_of(group))
            * shard.layer_bytes(group)
            * group.count(len(prompt), answer.transfer.kept_tokens)
            for shard in pair.layouts["generation"].shards(pair.model.spec)
            for group in pair.model.spec.groups
        )
        assert salt or answer.transfer.kept_tokens == answer.prefill.cached_tokens == 0
        assert sum(flow.kv_bytes + flow.state_bytes for flow in answer.transfer.flows) == held
        assert pair.options.route in ("auto", *{flow.route for flow in answer.transfer.flows})
        return answer
