"""One rank's part of a model: its stage's layers, with the embedding on the first stage and the head on the last."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.models.checkpoint import Checkpoint
from disagg.models.families import FAMILIES, Layer
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights
from disagg.pool.batch import Batch
from transceiver import CacheSpec, Layout, Shard


@dataclass(frozen=True)
class Model:
    """All that a rank needs to load its part. `source.open_model` makes one."""

    folder: Path
    config: SimpleNamespace
    spec: CacheSpec
    dtype: str
    stop_tokens: tuple[int, ...]
    identity: dict[str, str]
    stamps: list[tuple[int, int, int]]
    """Of the files that `identity` describes. A rank checks that it has loaded the same ones."""


class Decoder:
    def __init__(
        self, model: Model, w: Weights, parallel: Parallel, loaded_layer: Callable[[], None] = lambda: None
    ) -> None:
        c, shard, family = model.config, parallel.shard, FAMILIES[model.config.model_type]
        self._parallel, self._shape = parallel, (c.vocab_size, c.hidden_size)
        self.longest = c.max_position_embeddings
        self.dtype, self.width, self.words = w.dtype, c.hidden_size, c.vocab_size
        self._embedding_scale, self._branch_scale, self._logit_scale = family.scales(c)
        self._words = parallel.share(c.vocab_size)
        self._embedding = None
        embedding = w / "model" / "embed_tokens"
        if shard.stage == 0:
            self._embedding = embedding.read("weight", self._shape, [self._words])
        if shard.stage == shard.layout.pp - 1:
            self._norm = family.norm(c, w / "model" / "norm")
            if not c.tie_word_embeddings or "lm_head.weight" in w:
                head = w.read("lm_head.weight", self._shape, [self._words])
            elif self._embedding is None:
                head = embedding.read("weight", self._shape, [self._words])
            else:
                head = self._embedding
            self._head = w.kernels.projection(head, None)
        self._cached = {layer for group in model.spec.groups for layer in group.layers}
        self._layers: dict[int, Layer] = {}
        for index in shard.layers:
            group = next((group for group in model.spec.groups if index in group.layers), None)
            self._layers[index] = family.layer(c, w / "model" / "layers" / index, parallel, group, index)
            loaded_layer()

    def __call__(self, batch: Batch, inputs: Tensor, layer_done: Callable[[int], None] = lambda _: None) -> Tensor:
        """Run this stage on the tokens' ids, or on the previous stage's hidden states, and return its own."""
        hidden, branch = inputs if self._embedding is None else self._embed(inputs, self._embedding), None
        for index, layer in self._layers.items():
            for number, (norm, mixer) in enumerate(layer):
                hidden, x = norm.after_adding(hidden, branch, self._branch_scale)
                cached = number == 0 and index in self._cached
                partial = batch.mix(mixer, x) if cached else mixer(x, batch)
                if cached:
                    layer_done(index)
                branch = self._parallel.sum(partial)
        return hidden if branch is None else hidden.add(branch, alpha=self._branch_scale)

    def logprobs(self, hidden: Tensor) -> Tensor:
        """Of every word, on each rank of the last stage."""
        logits = self._head(self._norm(hidden)).float()
        logits = self._parallel.sum(F.pad(logits, (self._words.start, self.words - self._words.stop)))
        return (logits * self._logit_scale).log_softmax(-1)

    def _embed(self, ids: Tensor, table: Tensor) -> Tensor:
        local = (ids - self._words.start).clamp(0, len(self._words) - 1)
        mine = F.embedding(local, table) * (local + self._words.start == ids)[..., None]
        return self._parallel.sum(mine) * self._embedding_scale


def verify(model: Model, checkpoint: Checkpoint) -> None:
    """Refuse missing, misshapen and unexpected weights, without reading any."""
    weights = Weights(checkpoint, torch.float32, None)
    Decoder(model, weights, Parallel(Shard(model.spec, Layout(), 0)))
    weights.check_all_used()
