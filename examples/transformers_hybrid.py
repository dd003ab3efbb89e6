"""Moves the cache of an unmodified `transformers` hybrid to another process, which goes on from it.

Run it with no arguments. The model is a small Qwen3-Next with seeded weights, so nothing is downloaded.
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from transceiver import CacheSpec, Component, Group, Layout, Memory, Receiver, Sender, Shard, register

PROMPT, CONTINUATION = torch.arange(50)[None] * 7 % 100, torch.tensor([[3, 1, 4, 1, 5]])


def load() -> Any:
    sys.modules["fla"] = None  # transformers 5.17 would call its GPU kernels, even on the CPU.
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_experts": 0}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "full_attention_interval": 2}
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.Qwen3NextConfig(
        **sizes, **attention, **linear, linear_value_head_dim=8, initializer_range=0.2
    )
    model = transformers.Qwen3NextForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3)  # The state decays slowly, so that the answer depends on it.
    return model


def describe(config: Any, cache: Any) -> Memory:
    """A sequence of the batch is one block. Each view has the axes [block, token, unit, ...] or [slot, unit, ...]."""
    full, linear = (
        [layer for layer, kind in enumerate(config.layer_types) if kind == wanted]
        for wanted in ("full_attention", "linear_attention")
    )
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    kv = {name: [getattr(cache.layers[layer], name).transpose(1, 2) for layer in full] for name in ("keys", "values")}
    state = {"state": [cache.layers[layer].recurrent_states[0] for layer in linear]}
    # The conv's channels are three sections, which would be sharded each by its own heads.
    start = 0
    for name, units, width in (("q", key_heads, key_dim), ("k", key_heads, key_dim), ("v", heads, value_dim)):
        sections = [cache.layers[layer].conv_states[0][:, start : start + units * width] for layer in linear]
        state[name], start = [section.unflatten(1, (units, width)) for section in sections], start + units * width

    def components(views: dict[str, list[torch.Tensor]], lead: int) -> list[Component]:
        return [Component(name, "float32", t.shape[lead], t.shape[lead + 1 :]) for name, (t, *_) in views.items()]

    attention = Group("attention", full, config.num_attention_heads, per_token=True, components=components(kv, 2))
    delta = Group("delta", linear, heads, per_token=False, components=components(state, 1))
    shard = Shard(CacheSpec(config.num_hidden_layers, [attention, delta]), Layout(), rank=0)
    return register(shard, {"attention": kv, "delta": state})


def go_on(model: Any, cache: Any) -> torch.Tensor:
    steps = [model(token, past_key_values=cache).logits for token in CONTINUATION.split(1, 1)]
    return torch.cat(steps, 1).log_softmax(-1)


def context(pipe: Connection) -> None:
    model = load()
    cache = model(PROMPT, use_cache=True).past_key_values
    with Sender(describe(model.config, cache)) as sender:
        offer = sender.offer("request", PROMPT.shape[1], {"attention": [0], "delta": [0]})
        offer.seal()
        pipe.send(sender.address)
        offer.wait()
    pipe.send(go_on(model, cache).tolist())


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=context, args=(theirs,), daemon=True).start()
    theirs.close()
    model = load()
    # `transformers` allocates a cache as it fills it, so these blank ones come from a prompt of zeros.
    blank, cache = (model(torch.zeros_like(PROMPT), use_cache=True).past_key_values for _ in range(2))
    with Receiver(describe(model.config, cache)) as receiver:
        incoming = receiver.expect(ours.recv(), "request", PROMPT.shape[1])
        incoming.receive({"attention": [0], "delta": [0]})
        incoming.wait()
    expected = torch.tensor(ours.recv())
    without, gap = ((go_on(model, each) - expected).abs().max().item() for each in (blank, cache))
    print(f"Log-probabilities differ by {gap:.1e} after the transfer, and by {without:.1e} without it.")
    assert gap < 1e-5 < 1e-1 < without


if __name__ == "__main__":
    main()
