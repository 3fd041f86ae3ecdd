"""The HTTP API: each protocol's routes over the one pipeline in `lora_serve.serving`.

A protocol is a folder with its request models, a function from those to a `GenerationInput`, a
`ReplyFormatter` and an `ErrorFormat`. `app.build_api` puts them together.
"""
