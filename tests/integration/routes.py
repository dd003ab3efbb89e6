"""One pair of workers that takes either route, so that a test need not start a pair for each."""

from dataclasses import replace

from disagg.engine import rank
from disagg.engine.pair import Pair
from disagg.engine.sampling import GREEDY

ROUTES = ("ucx", "direct")


class EitherRoute(Pair):
    route = None

    def each_route(self):
        """Requests take the route that this has given last, and share no prefix with those of the other."""
        for self.route in ROUTES:
            yield self.route

    def submit(self, prompt, max_tokens, ignore_eos=False, salt="", label="", sampling=GREEDY):
        return super().submit(prompt, max_tokens, ignore_eos, f"{self.route}:{salt}", f"{self.route}:{label}", sampling)

    def wait(self, answer):
        super().wait(answer)
        assert {flow.route for flow in answer.transfer.flows} == {self.route}
        return answer


def run(target, pipe, model, options, seat):
    """A generation rank gets a receiver for each route, over its one pool. A request's key says which it takes."""
    make = rank._transceiver

    def make_both(seat, parallel, pool, settings):
        receivers = {route: make(seat, parallel, pool, replace(settings, route=route)) for route in ROUTES}
        expects, first = {route: each.expect for route, each in receivers.items()}, receivers[ROUTES[0]]
        first.expect = lambda sender, key, tokens: expects[key.split(":")[1]](sender, key, tokens)
        return first

    if seat.role == "generation":
        rank._transceiver = make_both
    target(pipe, model, options, seat)
