"""Schemas that are hard on the compiler."""


def chain_of_references(length):
    """At 10,000 it overflows llguidance's stack."""
    links = {
        str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}
