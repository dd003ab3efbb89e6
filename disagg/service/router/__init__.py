"""The HTTP front.

Read it in this order: `wire` and `peer` (one worker), `fleet` (all of them), `attempt` and `dispatch` (one prompt),
`text`, `requests` and `replies` (OpenAI's forms), `completion` (one HTTP request) and `server`.
"""
