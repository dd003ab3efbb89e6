"""Each family's layer, put together from the parts in `layers`. `c` is its config, as `transformers` reads it."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from disagg.kernels.interface import Function
from disagg.models.layers.attention import Attention
from disagg.models.layers.basic import Mlp, Norm, columns, linear, rows
from disagg.models.layers.delta import Delta
from disagg.models.layers.experts import Experts, sigmoid_router, softmax_router
from disagg.models.layers.mamba import Mamba
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver import Group

Mixer = Callable[[Tensor, Batch], Tensor]
Layer = list[tuple[Norm, Mixer]]
"""Residual branches, in order: each normalises the hidden states and adds its result to them."""


class Family(NamedTuple):
    layer: Callable[[SimpleNamespace, Weights, Parallel, Group | None, int], Layer]
    norm: Callable[[SimpleNamespace, Weights], Norm] = lambda c, w: Norm(w, c.hidden_size, c.rms_norm_eps)
    scales: Callable[[SimpleNamespace], tuple[float, float, float]] = lambda c: (1.0, 1.0, 1.0)
    """On the embeddings, on each residual branch, and on the logits."""


def _cacheless(function: Function) -> Mixer:
    return lambda x, batch: function(x)


def _two_branches(c: SimpleNamespace, w: Weights, mixer: Mixer, mlp: Function, offset: float = 0.0) -> Layer:
    return [
        (Norm(w / "input_layernorm", c.hidden_size, c.rms_norm_eps, offset), mixer),
        (Norm(w / "post_attention_layernorm", c.hidden_size, c.rms_norm_eps, offset), _cacheless(mlp)),
    ]


def _llama(c: SimpleNamespace, w: Weights, parallel: Parallel, group: Group | None, layer: int) -> Layer:
    assert group
    attention_bias, mlp_bias = (c.attention_bias, c.mlp_bias) if c.model_type == "llama" else (False, False)
    mixer = Attention(w / "self_attn", parallel, group, layer, c.hidden_size, rope=c.rope, bias=attention_bias)
    mlp = Mlp.load(w / "mlp", parallel, c.hidden_size, c.intermediate_size, c.hidden_act, bias=mlp_bias)
    return _two_branches(c, w, mixer, mlp)


def _nemotron_norm(c: SimpleNamespace, w: Weights) -> Norm:
    return Norm(w, c.hidden_size, c.layer_norm_epsilon)


def _nemotron(c: SimpleNamespace, w: Weights, parallel: Parallel, group: Group | None, layer: int) -> Layer:
    norm, w = _nemotron_norm(c, w / "norm"), w / "mixer"
    if group and group.per_token:
        return [(norm, Attention(w, parallel, group, layer, c.hidden_size))]
    if group:
        mamba = Mamba(
            w,
            parallel,
            group,
            layer,
            c.hidden_size,
            act=c.mamba_hidden_act,
            eps=c.layer_norm_epsilon,
            bias=c.use_bias,
            conv_bias=c.use_conv_bias,
            step_limits=c.time_step_limit,
        )
        return [(norm, mamba)]
    if c.layers_block_type[layer] == "moe":
        return [(norm, _cacheless(_nemotron_moe(c, w, parallel)))]
    return [(norm, _cacheless(_nemotron_mlp(c, w, parallel, c.intermediate_size)))]


def _nemotron_mlp(c: SimpleNamespace, w: Weights, parallel: Parallel, width: int) -> Mlp:
    return Mlp.load(w, parallel, c.hidden_size, width, c.mlp_hidden_act, gated=False, bias=c.mlp_bias)


def _nemotron_moe(c: SimpleNamespace, w: Weights, parallel: Parallel) -> Function:
    hidden, latent, count = c.hidden_size, c.moe_latent_size, c.n_routed_experts
    route = sigmoid_router(
        w / "gate",
        count,
        hidden,
        c.num_experts_per_tok,
        groups=c.n_group,
        top_groups=c.topk_group,
        renormalise=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
    )
    experts = Experts(
        w / "experts", parallel, count, latent or hidden, c.moe_intermediate_size, c.mlp_hidden_act, False
    )
    shared = _nemotron_mlp(c, w / "shared_experts", parallel, c.moe_shared_expert_intermediate_size)
    if not latent:
        return lambda x: experts(x, *route(x)) + shared(x)
    narrow = linear(w, rows(w / "fc1_latent_proj", (latent, hidden), None, c.mlp_bias))
    widen = linear(w, columns(w / "fc2_latent_proj", (hidden, latent), None, parallel, c.mlp_bias))
    return lambda x: widen(experts(narrow(x), *route(x))) + shared(x)


def _qwen(c: SimpleNamespace, w: Weights, parallel: Parallel, group: Group | None, layer: int) -> Layer:
    assert group
    mixer: Mixer
    hidden, eps, original = c.hidden_size, c.rms_norm_eps, c.model_type == "qwen3_next"
    if group.per_token:
        q_norm, k_norm = (Norm(w / "self_attn" / name, c.head_dim, eps, 1.0) for name in ("q_norm", "k_norm"))
        mixer = Attention(
            w / "self_attn",
            parallel,
            group,
            layer,
            hidden,
            rope=c.rope,
            bias=c.attention_bias,
            gated=True,
            norms=(q_norm, k_norm),
        )
    else:
        mixer = Delta(
            w / "linear_attn", parallel, group, layer, hidden, act=c.hidden_act, eps=eps, interleaved=original
        )
    sparse = c.model_type.startswith("qwen3_5_moe")
    if original:
        sparse = c.num_experts > 0 and layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0
    if sparse:
        mlp = _qwen_moe(c, w / "mlp", parallel, renormalise=c.norm_topk_prob if original else True)
    else:
        mlp = Mlp.load(w / "mlp", parallel, hidden, c.intermediate_size, c.hidden_act)
    return _two_branches(c, w, mixer, mlp, offset=1.0)


def _qwen_moe(c: SimpleNamespace, w: Weights, parallel: Parallel, renormalise: bool) -> Function:
    route = softmax_router(w / "gate", c.num_experts, c.hidden_size, c.num_experts_per_tok, renormalise)
    experts = Experts(w / "experts", parallel, c.num_experts, c.hidden_size, c.moe_intermediate_size, c.hidden_act)
    shared = Mlp.load(w / "shared_expert", parallel, c.hidden_size, c.shared_expert_intermediate_size, c.hidden_act)
    gate = linear(w, rows(w / "shared_expert_gate", (1, c.hidden_size)))
    return lambda x: experts(x, *route(x)).addcmul_(gate(x).sigmoid(), shared(x))


def _granite(c: SimpleNamespace, w: Weights, parallel: Parallel, group: Group | None, layer: int) -> Layer:
    assert group
    mixer: Mixer
    if group.per_token:
        mixer = Attention(
            w / "self_attn",
            parallel,
            group,
            layer,
            c.hidden_size,
            rope=c.rope if c.position_embedding_type == "rope" else None,
            bias=c.attention_bias,
            scale=c.attention_multiplier,
        )
    else:
        mixer = Mamba(
            w / "mamba",
            parallel,
            group,
            layer,
            c.hidden_size,
            act=c.hidden_act,
            eps=c.rms_norm_eps,
            bias=c.mamba_proj_bias,
            conv_bias=c.mamba_conv_bias,
            step_limits=c.time_step_limit or (0.0, math.inf),
        )
    return _two_branches(c, w, mixer, _granite_mlp(c, w, parallel))


def _granite_mlp(c: SimpleNamespace, w: Weights, parallel: Parallel) -> Function:
    hidden, width, count = c.hidden_size, c.shared_intermediate_size, c.num_local_experts
    mine, joined = parallel.share(width), w / "shared_mlp" / "input_linear"
    ups = [rows(joined, (2 * width, hidden), [span(mine, 1, offset)]) for offset in (0, width)]
    shared = Mlp(w, ups, columns(w / "shared_mlp" / "output_linear", (hidden, width), mine, parallel), c.hidden_act)
    if not count:
        return shared
    route = softmax_router(w / "block_sparse_moe" / "router", count, hidden, c.num_experts_per_tok)
    experts = Experts(w / "block_sparse_moe" / "experts", parallel, count, hidden, c.intermediate_size, c.hidden_act)
    return lambda x: experts(x, *route(x)) + shared(x)


_QWEN = Family(_qwen, norm=lambda c, w: Norm(w, c.hidden_size, c.rms_norm_eps, 1.0))
FAMILIES = {
    "llama": Family(_llama),
    "mistral": Family(_llama),
    "ministral": Family(_llama),
    "nemotron_h": Family(_nemotron, norm=_nemotron_norm),
    "qwen3_next": _QWEN,
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "granitemoehybrid": Family(
        _granite, scales=lambda c: (c.embedding_multiplier, c.residual_multiplier, 1 / c.logits_scaling)
    ),
}
