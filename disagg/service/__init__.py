"""Serving: a worker's gRPC front in `worker`, the OpenAI-compatible `router`, and what both use."""

import os

# gRPC reads this as it loads. It would log every refused connection, in a form of its own.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
