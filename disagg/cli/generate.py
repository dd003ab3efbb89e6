"""`disagg generate`"""

import json
import re
import sys
from collections.abc import Iterator
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from disagg.cli import options
from disagg.cli.output import loading, printable
from disagg.errors import DisaggError
from disagg.sizes import parse_size, show_size
from transceiver.layout import Layout

if TYPE_CHECKING:
    from disagg.engine.pair import Answer


class OrderedPrompts(typer.core.TyperCommand):
    """Notes the order in which --prompt and --prompt-ids were mixed, which the parsed lists lose."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["prompts"] = [option.name for option in given if option.name in ("prompt", "prompt_ids")]
        return super().parse_args(ctx, args)


def generate(
    ctx: typer.Context,
    model: Annotated[str, Option(help="A folder or a Hugging Face id.")],
    context: options.Context,
    generation: options.Generation,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="Repeat it for more prompts.")] = None,
    prompt_ids: Annotated[list[str] | None, Option(metavar="5,6,7", help="A prompt that needs no tokenizer.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate for each prompt.")] = 32,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-sequence token.")] = False,
    dtype: Annotated[
        str | None, Option("--dtype", metavar="DTYPE", help="By default float32 on the CPU, the model's own on a GPU.")
    ] = None,
    state_dtype: options.StateDtype = "float32",
    device: options.Device = None,
    route: options.Route = options.RouteName.auto,
    pool_size: Annotated[
        str | None, Option(metavar="SIZE", help="Each rank's budget for KV and state. By default it suits the device.")
    ] = None,
    host_pool_size: Annotated[
        str, Option(metavar="SIZE", help="Each rank's host memory for evicted blocks and snapshots.")
    ] = "0",
    reuse: Annotated[bool, Option(help="Keep prompts' KV and state snapshots for later prompts.")] = True,
    snapshot_interval: Annotated[
        int | None, Option(min=1, help="Tokens between snapshots. By default those whose KV weighs one state.")
    ] = None,
    cache_salt: Annotated[
        list[str] | None, Option(help="Only prompts with the same salt share a cache. Give one, or one for each.")
    ] = None,
    max_batch_size: Annotated[int, Option(min=1, max=4096, help="Requests that a step has room for.")] = 1,
    draft_tokens: Annotated[int, Option(min=0, max=32, help="Verify n-gram drafts of this length.")] = 0,
    cuda_graphs: Annotated[bool, Option(help="Decode from CUDA graphs, on a GPU where tp is 1.")] = True,
    block_size: Annotated[int, Option(min=1, max=4096, help="Tokens in a KV block.")] = 16,
    transfer_buffer_size: options.BufferSize = None,
    max_tokens_in_buffer: Annotated[
        int | None, Option(min=1, help="Set that cap to each rank's share of a request this long.")
    ] = None,
    chunk_size: Annotated[int, Option(min=1, help="Tokens in a prefill chunk.")] = 2048,
    overlap: Annotated[bool, Option(help="Let the cache leave while prefill runs.")] = True,
    transfer_timeout: Annotated[
        float, Option(min=0.001, help="Seconds that a transfer may go without progress.")
    ] = 600,
    as_json: options.Json = False,
) -> None:
    """Prefill on one layout, move the cache, and decode greedily on another."""
    layouts = Layout.parse(context), Layout.parse(generation)
    given: dict[str, Iterator[str | list[int]]] = {
        "prompt": iter(prompt or []),
        "prompt_ids": map(_parse_ids, prompt_ids or []),
    }
    prompts = [next(given[name]) for name in ctx.meta["prompts"]]
    if not prompts:
        raise DisaggError("there is no prompt; give --prompt TEXT or --prompt-ids 5,6,7")
    if not all(prompts):
        raise DisaggError("a prompt is empty; give at least one token")
    if transfer_buffer_size and max_tokens_in_buffer:
        raise DisaggError("--transfer-buffer-size and --max-tokens-in-buffer set the same cap; give one of them")
    pool_bytes, buffer_bytes = (
        None if size is None else parse_size(size) for size in (pool_size, transfer_buffer_size)
    )
    host_pool_bytes, salts = parse_size(host_pool_size), [ascii(salt) for salt in cache_salt or [""]]
    if len(salts) not in (1, len(prompts)):
        raise DisaggError(f"there are {len(salts)} salts for {len(prompts)} prompts; give one, or one for each")
    dtypes = options.dtype_name(dtype, 2) if dtype else None, options.dtype_name(state_dtype, 2)

    from disagg.engine.processes import preload

    preload()
    from disagg.engine.options import Options
    from disagg.engine.pair import Pair
    from disagg.models.source import open_model, open_tokenizer

    where = options.device_name(device)
    opened = open_model(model, where, *dtypes)
    tokenizer = open_tokenizer(opened)
    requests = [_encode(tokenizer, each) if isinstance(each, str) else each for each in prompts]
    settings = Options(
        device=where,
        route=route.value,
        pool_bytes=pool_bytes,
        block_size=block_size,
        buffer_bytes=buffer_bytes,
        buffer_tokens=max_tokens_in_buffer,
        expected_tokens=tuple(len(ids) + max_tokens for ids in requests),
        host_pool_bytes=host_pool_bytes,
        reuse=reuse,
        snapshot_interval=snapshot_interval,
        max_batch_size=max_batch_size,
        draft_tokens=draft_tokens,
        cuda_graphs=cuda_graphs,
        chunk_tokens=chunk_size,
        overlap=overlap,
        transfer_timeout=transfer_timeout,
    )
    with Pair(opened, *layouts, settings) as pair:
        for ids in requests:
            pair.check(ids, max_tokens)
        with loading() as progress:
            pair.start(progress)
        for ids, salt in zip(requests, cycle(salts)):
            result = summary(pair.wait(pair.submit(ids, max_tokens, ignore_eos, salt)), tokenizer)
            print(json.dumps(result) if as_json else _text(result, tokenizer), flush=True)
            if not as_json:
                print(describe_transfer(result["transfer"]), file=sys.stderr)


def summary(answer: "Answer", tokenizer: Any | None) -> dict[str, Any]:
    assert answer.transfer and answer.prefill
    ids, flows = [token.id for token in answer.tokens], answer.transfer.flows
    return {
        "token_ids": ids,
        "logprobs": [token.logprob for token in answer.tokens],
        "text": tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else "",
        "cached_tokens": answer.prefill.cached_tokens,
        "drafted_tokens": sum(token.drafted for token in answer.tokens),
        "transfer": {
            "route": "+".join(sorted({flow.route for flow in flows})),
            "kv_bytes": sum(flow.kv_bytes for flow in flows),
            "state_bytes": sum(flow.state_bytes for flow in flows),
            "seconds": answer.transfer.seconds,
            "wait_seconds": answer.transfer.at - answer.prefill.ended,
        },
    }


def describe_transfer(transfer: dict[str, Any]) -> str:
    size, seconds = transfer["kv_bytes"] + transfer["state_bytes"], transfer["seconds"]
    if not size:
        return "Moved nothing: the generation worker had it all."
    return (
        f"Moved {show_size(transfer['kv_bytes'])} of KV and {show_size(transfer['state_bytes'])} of state "
        f"by the {transfer['route']} route in {seconds * 1e3:.1f} ms ({size / seconds / 1e9:.2f} GB/s)."
    )


def _text(result: dict[str, Any], tokenizer: Any | None) -> str:
    return printable(result["text"]) if tokenizer else ",".join(map(str, result["token_ids"]))


def _parse_ids(text: str) -> list[int]:
    words = text.strip().strip("[]").replace(",", " ").split()
    for word in words:
        if not re.fullmatch("-?[0-9]{1,18}", word):
            raise DisaggError(f"{word[:40]!r} in --prompt-ids is not a token id; write whole numbers, like 5,6,7")
    return list(map(int, words))


def _encode(tokenizer: Any | None, text: str) -> list[int]:
    if tokenizer is None:
        raise DisaggError("this model has no tokenizer files; give --prompt-ids instead of --prompt")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DisaggError("a prompt is not valid UTF-8; convert it") from error
    return tokenizer.encode(text)
