"""The ranks' events in the form of `proto/worker.proto`."""

from dataclasses import asdict

from disagg.engine import messages as m
from disagg.service.errors import MAX_MESSAGE_LENGTH
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.worker.ranks import Event


def fill(out: pb.Event, event: Event, arrived: float) -> pb.Event:
    """In place, since protobuf would copy an event into a larger message. `arrived` is when its request did."""
    match event:
        case m.Token():
            token = out.token
            token.id = event.id
            token.logprob = event.logprob
            if event.top_ids:
                token.top_ids.extend(event.top_ids)
                token.top_logprobs.extend(event.top_logprobs)
            if event.finish_reason:
                token.finish_reason = event.finish_reason
        case m.Prefilled(_, cached, started, ended):
            times = {"queued_seconds": started - arrived, "seconds": ended - started}
            out.MergeFrom(pb.Event(prefilled={"cached_tokens": cached, **times}))
        case m.Committed(_, kept, flows, seconds, at):
            times = {"waiting_seconds": max(at - arrived - seconds, 0), "moving_seconds": seconds}
            out.MergeFrom(pb.Event(committed={"kept_tokens": kept, "flows": list(map(asdict, flows)), **times}))
        case m.Ended(error=error, cause=cause):
            out.MergeFrom(pb.Event(ended={"cause": cause, "error": error[:MAX_MESSAGE_LENGTH]} if error else {}))
    return out
