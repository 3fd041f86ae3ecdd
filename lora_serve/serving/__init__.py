"""From a request in any protocol to deltas of its reply. It knows neither HTTP, Ray nor torch."""
