"""What every protocol needs of HTTP: keys, bodies, replies, errors and the request log."""
