"""One byte budget per rank, cut into equal pages.

Rank 0 decides in terms of blocks and states (`allocator`, with `tree`, `tier` and `capacity`). Its `orders` reach every
rank, whose `store` carries them out on its own pages (`pool`, `pages`, `mover`). Kernels find a layer's
bytes through `views`, and a request's pages through the `index` of their `batch`.
"""

BLOCK_SIZE = 16
"""Tokens in a KV block, by default."""
