"""Keys files in which a tenant's key is its name."""

import hashlib

import httpx
import yaml


def write_keys(path, **tenants):
    """Write the tenants with their settings, and return the server's settings for the file."""
    entries = [
        {"name": name, "key_sha256": hashlib.sha256(name.encode()).hexdigest(), **settings}
        for name, settings in tenants.items()
    ]
    beside = path.with_suffix(".new")
    beside.write_text(yaml.safe_dump({"tenants": entries}))
    beside.rename(path)
    return {"keys_file": str(path), "api_key": "api", "admin_key": "admin"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def client_of(server, key):
    return httpx.Client(base_url=server.url, headers=bearer(key), timeout=60, trust_env=False)
