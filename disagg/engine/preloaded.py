"""What the process that ranks are forked from loads once for them all. None of it starts a thread or opens a GPU."""

import gc

# Imports leave no garbage, and collecting during them takes a third of their time.
gc.disable()
try:
    import disagg.engine.rank  # noqa: F401
    from transceiver.links.ucx import worker as ucx
    from transceiver.memory import claims, placement

    claims.load()
    placement.load()
    ucx.load()
finally:
    gc.freeze()
    gc.enable()
