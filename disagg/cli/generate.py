"""`disagg generate`"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from disagg.cli import options
from disagg.cli.engine import EngineFlags
from disagg.cli.groups import with_groups
from disagg.cli.output import loading, printable
from disagg.errors import DisaggError
from disagg.sizes import show_size
from transceiver import Layout

if TYPE_CHECKING:
    from disagg.engine.pair import Answer


class OrderedPrompts(typer.core.TyperCommand):
    """Notes the order in which --prompt and --prompt-ids were mixed, which the parsed lists lose."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["prompts"] = [option.name for option in given if option.name in ("prompt", "prompt_ids")]
        return super().parse_args(ctx, args)


@with_groups
def generate(
    ctx: typer.Context,
    model: options.Model,
    context: options.Context,
    generation: options.Generation,
    engine: EngineFlags,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="Repeat it for more prompts.")] = None,
    prompt_ids: Annotated[list[str] | None, Option(metavar="5,6,7", help="A prompt that needs no tokenizer.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate for each prompt.")] = 32,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-sequence token.")] = False,
    cache_salt: Annotated[
        list[str] | None, Option(help="Only prompts with the same salt share a cache. Give one, or one for each.")
    ] = None,
    max_batch_size: options.BatchSize = 1,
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
    salts = [ascii(salt) for salt in cache_salt or [""]]
    if len(salts) not in (1, len(prompts)):
        raise DisaggError(f"there are {len(salts)} salts for {len(prompts)} prompts; give one, or one for each")
    opened, settings = engine.open(model, max_batch_size=max_batch_size)

    from disagg.engine.pair import Pair
    from disagg.models.tokenizer import open_tokenizer

    tokenizer = open_tokenizer(opened.folder)
    requests = [_encode(tokenizer, each) if isinstance(each, str) else each for each in prompts]
    settings = replace(settings, expected_tokens=tuple(len(ids) + max_tokens for ids in requests))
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
