"""The `disagg` command, whose worker also logs when each prefill ended. Every process has the same clock."""

import asyncio
import re


def prefill_ends(log):
    return [float(moment) for moment in re.findall(r"PREFILLED (\S+)\n", log)]


def main():
    from disagg.engine.processes import preload

    # As in the command itself, the ranks' imports run beside this process's own.
    preload()
    from disagg.cli.main import main
    from disagg.engine.messages import Prefilled
    from disagg.service.worker.ranks import Ranks

    deliver = Ranks._deliver

    def deliver_and_note(ranks, event):
        deliver(ranks, event)
        if isinstance(event, Prefilled):
            # Later, so that writing does not delay the hand-over.
            asyncio.get_running_loop().call_later(0.1, lambda: print(f"PREFILLED {event.ended}", flush=True))

    Ranks._deliver = deliver_and_note
    main()


if __name__ == "__main__":
    main()
