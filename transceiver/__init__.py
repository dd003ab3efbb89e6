"""Moves a request's cache between two layouts. It knows no model.

Read it in this order: `cache` (what is held), `layout` (who holds it), `plan` (who sends it), `memory` (where it
lies), `copy` (the kernels), `buffer`, `routes`, and last `sender` and `receiver`.
"""
