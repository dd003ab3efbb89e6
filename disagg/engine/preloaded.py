"""What the process that ranks are forked from loads once for them all. None of it starts a thread or opens a GPU."""

import gc

# Imports leave no garbage, and collecting during them takes a third of their time.
gc.disable()
try:
    import disagg.engine.rank  # noqa: F401
    from transceiver import preload

    preload()
finally:
    gc.freeze()
    gc.enable()
