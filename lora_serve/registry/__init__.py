"""Which name means which adapter: the controller's records, and the rules for changing them. No Ray."""
