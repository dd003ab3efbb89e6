"""A cache's description, who holds each part, and who sends it. All of this is pure, and imports no PyTorch."""
