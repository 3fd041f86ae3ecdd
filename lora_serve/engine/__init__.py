"""The engine: requests in, tokens out. It handles plain data, and knows neither torch nor Ray."""
