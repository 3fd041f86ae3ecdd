"""The routes for operators: administration, health, metrics and the status page."""
