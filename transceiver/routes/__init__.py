"""How bytes cross: `direct` reads the sender's memory, and `packer` and `unpacker` are the UCX route's ends."""
