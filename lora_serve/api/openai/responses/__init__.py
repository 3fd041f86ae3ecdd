"""OpenAI's Responses API, without stored state: ingresses share nothing of a request."""
