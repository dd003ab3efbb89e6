"""Everything that knows about models and serving.

Imports point one way: cli -> bench -> engine -> models -> pool -> geometry -> transceiver.
"""
