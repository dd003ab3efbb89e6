"""The HTTP front.

Read it in this order: `peer` (one worker), `fleet` (all of them), `dispatch` (one prompt through a pair), `text`,
`requests` and `replies` (OpenAI's forms), `completion` (one HTTP request) and `server`.
"""
