"""Adapters that put the transceiver into other engines, through its public API alone."""
