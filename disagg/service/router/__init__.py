"""The HTTP front.

Read it in this order: `wire`, `multiplex` and `peer` (one worker), `fleet` (all of them), `attempt` and `dispatch` (one
prompt), `api` and `server`. For our own workers the API is `text`, `requests` and `replies` (OpenAI's forms),
`completion` (one HTTP request) and `workers_api`. For vLLM servers it is the folder `vllm`.
"""
