"""Everything that knows about models and serving.

Imports point one way: cli -> bench -> service -> engine -> models -> pool -> geometry -> transceiver.
"""
