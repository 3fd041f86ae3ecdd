"""A replica's workers, as Ray actors."""
