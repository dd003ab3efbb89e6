"""How a cache's bytes cross. `direct` reads the sender's pool, and `staged` goes through its transfer buffer."""
