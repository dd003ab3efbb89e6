"""The context server's half in vLLM's scheduler: which requests are offered, and how far each has come.

An offer holds a reference to each of its blocks until every rank has ended it. So nothing that vLLM does with the
request, be it a preemption, an abort or a window that slides on, can change a block that a receiver may be reading.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

from disagg.connectors.vllm import tickets
from disagg.connectors.vllm.blocks import first_token, holding, is_state
from disagg.connectors.vllm.orders import News, Offer, Orders, Progress
from disagg.connectors.vllm.prompts import Digests, params_of, travelling_tokens
from disagg.connectors.vllm.settings import ranks_of
from disagg.service.vllm_params import ADDRESS, TRANSFER
from transceiver import Secret

_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Prompt:
    request: Any
    tokens: int
    digest: bytes
    key: str
    awaited: bool
    """A generation server has the key already, so each chunk leaves as it ends."""
    given: list[int]
    """How many of each group's blocks its offer has."""
    offered: bool = False
    sealed: bool = False

    @property
    def under_way(self) -> bool:
        return self.offered and not self.sealed


@dataclass
class _Pins:
    ranks: int
    """Those that have not ended the offer."""
    blocks: list[Any] = field(default_factory=list)
    withdrawn: bool = False


class Offers:
    def __init__(
        self, config: Any, manager: Any, specs: Sequence[Any], digests: Digests, secrets: Sequence[Secret]
    ) -> None:
        self._manager, self._specs = manager, specs
        self._ranks, self._secrets = ranks_of(config), secrets
        self._whole_layers = not config.parallel_config.use_ubatching
        """With micro-batches, a layer runs once for each part of a step."""
        self._states_in_turn = not config.speculative_config
        """With a drafter, vLLM may write a state only after it has sampled."""
        self._has_states = any(map(is_state, specs))
        self._address = ""
        self._keys, self._digests = tickets.Keys(), digests
        self._prompts: dict[str, _Prompt] = {}
        self._pins: dict[str, _Pins] = {}
        self._abandoned: list[_Prompt] = []

    @property
    def busy(self) -> bool:
        return bool(self._pins or self._abandoned)

    def frees_soon(self) -> bool:
        """Blocks will come back whatever any receiver does. A sealed offer's may wait for room in the other pool."""
        withdrawn = any(pins.withdrawn for pins in self._pins.values())
        preempted = (
            each.under_way and each.request.status == RequestStatus.PREEMPTED for each in self._prompts.values()
        )
        return withdrawn or bool(self._abandoned) or any(preempted)

    def add(self, request: Any) -> None:
        params = params_of(request)
        if not params.get("do_remote_decode") or not (tokens := travelling_tokens(request)):
            return
        digest, awaited = self._digests.of(request, tokens), TRANSFER in params
        key, first = self._keys.name(params, digest) if awaited else (uuid.uuid4().hex, True)
        if not first or key in self._pins:
            return
        self._prompts[request.request_id] = _Prompt(request, tokens, digest, key, awaited, [0] * len(self._specs))
        if self._has_states:
            # A state cannot step back, so this server stops one token short. A call's choices share the list.
            request.prompt_token_ids = request.prompt_token_ids[:-1]
            del request._all_token_ids[-1]
            request.num_prompt_tokens, request.max_tokens = tokens, 1

    def holds_back(self, request: Any) -> bool:
        """Its answer needs rank 0's address, which comes with the server's first step."""
        return not self._address and bool(params_of(request).get("do_remote_decode"))

    def step(self, scheduled: Any, orders: Orders) -> None:
        orders.tell_address = not self._address
        for id in scheduled.preempted_req_ids or ():
            # The receiver gives its blocks back too. If it waited, the two pools could wait for each other.
            if id in self._prompts and self._prompts[id].under_way:
                self._abandoned.append(self._prompts.pop(id))
        for id in self._prompts.keys() & scheduled.num_scheduled_tokens.keys():
            self._advance(self._prompts[id], scheduled.num_scheduled_tokens[id], orders)
        for prompt in self._abandoned:
            self._offer(prompt, orders)
            if prompt.key in self._pins:
                self._pins[prompt.key].withdrawn = True
                orders.withdrawals.append(prompt.key)
        self._abandoned.clear()

    def hear(self, news: News) -> None:
        self._address = news.address or self._address
        for key, ranks in news.ended.items():
            self._pins[key].ranks -= ranks
            if not self._pins[key].ranks:
                # A prompt's end leaves the prefix cache before its start.
                self._manager.block_pool.free_blocks(reversed(self._pins.pop(key).blocks))

    def finished(self, request: Any) -> dict[str, Any] | None:
        """What to tell the proxy."""
        prompt = self._prompts.pop(request.request_id, None)
        if params_of(request).get(ADDRESS) and self._address:
            return tickets.issue(tickets.Ticket(self._address), self._secrets)
        if prompt and prompt.sealed and request.status in _ANSWERED:
            return tickets.issue(tickets.Ticket(self._address, prompt.key), self._secrets)
        if prompt and (prompt.offered or prompt.awaited):
            self._abandoned.append(prompt)
        return None

    def _advance(self, prompt: _Prompt, new_tokens: int, orders: Orders) -> None:
        computed = prompt.request.num_computed_tokens
        if prompt.sealed:
            if self._has_states and computed >= prompt.tokens:
                # The request goes on for all that, and this step would change the state.
                self._abandoned.append(self._prompts.pop(prompt.request.request_id))
            return
        tokens = min(computed + new_tokens, prompt.tokens)
        prompt.sealed = tokens == prompt.tokens
        if prompt.sealed or prompt.awaited:
            self._offer(prompt, orders)
            if prompt.key in self._pins:
                digest = prompt.digest if prompt.sealed else None
                blocks, by_layer = self._pin_new_blocks(prompt, tokens), prompt.awaited and self._whole_layers
                with_states = prompt.sealed and self._states_in_turn
                orders.progress.append(Progress(prompt.key, blocks, tokens, digest, by_layer, with_states))

    def _offer(self, prompt: _Prompt, orders: Orders) -> None:
        if not prompt.offered:
            prompt.offered = True
            self._pins[prompt.key] = _Pins(self._ranks)
            orders.offers.append(Offer(prompt.key, prompt.tokens))

    def _pin_new_blocks(self, prompt: _Prompt, tokens: int) -> list[list[int]]:
        ids = []
        for index, blocks in enumerate(self._manager.get_blocks(prompt.request.request_id).blocks):
            spec, given = self._specs[index], prompt.given[index]
            new = () if is_state(spec) and not prompt.sealed else holding(spec, blocks, tokens)[given:]
            before_window = max(first_token(spec, prompt.tokens) // spec.block_size - given, 0)
            self._manager.block_pool.touch(new[before_window:])
            self._pins[prompt.key].blocks += new[before_window:]
            prompt.given[index] += len(new)
            ids.append([block.block_id for block in new])
        return ids
