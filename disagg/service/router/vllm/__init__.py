"""The router in front of vLLM servers. A request reaches them as the client wrote it, and so does the answer return.

`wire` talks to one server, `body` is what a request says, `relay` makes its two calls, and `api` serves it.
"""
