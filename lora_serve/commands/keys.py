"""`lora-serve keys new`: a key for a tenant, and its hash for the keys file."""

import argparse
import secrets

from lora_serve.serving.tenants.keys_file import hash_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    summary = "print a new key, and the hash that goes into the keys file"
    actions.add_parser("new", help=summary, description=summary)


def run(args: argparse.Namespace) -> int:
    # The prefix lets a scanner for secrets find the key, and tells it from its hash.
    key = f"lsk-{secrets.token_hex(24)}"
    print(f"key: {key}")
    print(f"key_sha256: {hash_key(key.encode())}")
    return 0
