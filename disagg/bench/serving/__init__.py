"""What a client sees of an OpenAI server under load. Only `workers`, which starts our own, needs PyTorch."""
