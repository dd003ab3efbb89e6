"""Benchmarks: `transfer` beside its baselines, `prefill` with a feature off and on, and `pool` beside a split."""
