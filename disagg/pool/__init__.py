"""One byte budget per rank, cut into equal pages.

Rank 0 decides in terms of blocks and states (`allocator`, with `tree`, `tier` and `capacity`). Its `orders` reach every
rank, whose `store` carries them out on its own pages (`pool`, `pages`, `mover`). A `batch` is a forward pass's view.
"""
