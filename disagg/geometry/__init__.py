"""From a model's `config.json` to the description of its cache. No weights are needed."""
